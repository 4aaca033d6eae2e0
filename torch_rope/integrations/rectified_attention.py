"""Rectified attention inside a transformers attention layer.

The layer keeps its own projections and norms. Its rotary function and its cache update do nothing, and its
attention function is ours, which encodes, caches and attends.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_rope._core.compat import can_wait_for, is_readable
from torch_rope.attention.core import attend
from torch_rope.attention.visibility import Visibility
from torch_rope.encodings import Rectified
from torch_rope.integrations import hf_compat
from torch_rope.integrations.editing import View, globals_used, stock_class
from torch_rope.integrations.guards import may_read, require
from torch_rope.integrations.masks import read_mask
from torch_rope.integrations.removal import Unrotated as Unrotated  # pickles name it here
from torch_rope.integrations.rotary_tables import origin_of

# The global names through which a layer finds its attention function.
REGISTRY, EAGER = "ALL_ATTENTION_FUNCTIONS", "eager_attention_forward"
_POSITION_BYTES = 8
_SCORE_OPTIONS = ("head_mask", "position_bias", "softcap", "s_aux")


class LayerCall:
    """What a layer was called with and does not pass on to its attention function."""

    def __init__(self, cache: Any, arguments: dict[str, Any]) -> None:
        self.cache, self.cache_position = cache, arguments.get("cache_position")
        self.positions: Any = arguments.get("position_ids")
        self.tables = arguments.get("position_embeddings")
        self.layer: Any = None

    def defer(self, k: Tensor, v: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """In place of the cache's `update`, which must wait until the keys are encoded."""
        self.layer, self.update_args, self.update_kwargs = layer_idx, args, kwargs
        return k, v


class DefersCaching:
    """Goes ahead of a stock attention class."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        cache = hf_compat.find_cache(*args, *kwargs.values())
        call = LayerCall(cache, kwargs)
        if cache is not None:
            idle = View(cache, {"update": call.defer})
            args = tuple(idle if each is cache else each for each in args)
            kwargs = {name: idle if each is cache else each for name, each in kwargs.items()}
        return super().forward(*args, **kwargs, rectified_call=call)  # type: ignore[misc]


@dataclass(frozen=True)
class OneFunction:
    """Stands in for transformers' registry of attention functions."""

    function: Any

    def get_interface(self, implementation: str, default: Any = None) -> Any:
        if implementation not in ("sdpa", "eager"):
            raise ValueError(
                f"attn_implementation={implementation!r}, but rectified attention reads the masks of 'sdpa' "
                "and 'eager' only; call model.set_attn_implementation('sdpa')"
            )
        return self.function

    def __getitem__(self, implementation: str) -> Any:
        return self.get_interface(implementation)


def rectified_attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    *,
    rectified_call: LayerCall,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Every check comes before the cache is updated, so that a refused call leaves it as it was."""
    encoding: Rectified = module.rectified[0]
    call, positions = rectified_call, rectified_call.positions
    if positions is None or positions.is_floating_point():
        raise ValueError("rectified attention needs position_ids, as integers")
    _check_tables(module, call)
    if q.shape[2] == 1 and not is_readable(positions) and _is_plain_step(module, attention_mask, options):
        q, k, v, visibility = _prepare_step(encoding, call, q, k, v, attention_mask)
    else:
        keys = q.shape[2] + int(_cached_length(call, k))
        mask = None if attention_mask is None else attention_mask[..., :keys]
        is_stock = can_wait_for(positions) and bool((positions < encoding.start).all())
        key_padding_mask = None if is_stock else _check_call(module, mask, q.shape[2], keys, options)
        q, k, v, key_positions = _encode_and_cache(encoding, call, q, k, v, keys)
        if is_stock:  # within the trained length, the model's own function honours any mask and option
            q, k = encoding.rope.rotate(q, positions), encoding.rope.shift(k, key_positions)
            return _stock_function(module)(module, q, k, v, mask, **options)
        visibility = Visibility(True, key_padding_mask=key_padding_mask, positions=key_positions)
    scale = q.shape[-1] ** -0.5 if options.get("scaling") is None else options["scaling"]
    out = attend(q, k, v, visibility, scale, encoding, options.get("dropout", 0.0))
    return out.transpose(1, 2).contiguous(), None  # some layers view it


def _is_plain_step(module: Any, mask: Tensor | None, options: dict[str, Any]) -> bool:
    """Whether rectified attention honours all that one query asks for, as shapes and dtypes alone show."""
    is_padding = mask is None or (mask.dtype is torch.bool and mask.shape[1] == 1)
    return is_padding and _unsupported_option(module, options) is None


def _prepare_step(
    encoding: Rectified, call: LayerCall, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Visibility]:
    """A decode step that reads no tensor's values, and so never waits for a GPU."""
    cached = _cached_length(call, k)
    # A static cache counts on its device. So the step takes all its slots, and the mask hides the empty ones.
    takes_all = isinstance(cached, Tensor) and not getattr(_cache_layer(call), "is_sliding", False)
    keys = mask.shape[-1] if takes_all and mask is not None else int(cached) + 1
    q, k, v, positions = _encode_and_cache(encoding, call, q, k, v, keys)
    # The last slot gives the query's position. It holds the query's own key, or is empty and hidden.
    positions = torch.cat((positions[:, :-1], call.positions.expand(len(positions), 1)), 1)
    return q, k, v, Visibility(True, positions=positions, allowed=None if mask is None else mask[..., :keys])


def _encode_and_cache(
    encoding: Rectified, call: LayerCall, q: Tensor, k: Tensor, v: Tensor, keys: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The queries, all keys and values so far, and the keys' positions."""
    positions = call.positions
    q, k = encoding.encode_qk(q, k, positions, 0)
    if call.cache is not None:
        k, v, positions = _update(call, k, v, keys)
    return q.to(v.dtype), k.to(v.dtype), v, positions  # under autocast, a norm can leave them wider than v


def _stock_function(module: Any) -> Any:
    scope, implementation = globals_used(stock_class(module)), module.config._attn_implementation
    return scope[REGISTRY]["sdpa"] if implementation == "sdpa" else scope[EAGER]


def _check_tables(module: Any, call: LayerCall) -> None:
    """Rectified attention rotates by itself, so it would miss what a hook did to the model's tables."""
    if call.tables is None or len(module.rectified) < 2:
        return
    tables = [call.tables] if isinstance(call.tables, Tensor) else call.tables
    origin = origin_of(tables)
    if origin is not None and origin.positions is call.positions:
        return
    expected = module.rectified[1].make(tables[0].real, call.positions)
    for ours, theirs in zip([expected] if isinstance(expected, Tensor) else expected, tables, strict=True):
        require(
            ours.shape == theirs.shape and ((ours - theirs).abs() <= 2.0**-7 * ours.abs() + 1e-6).all(),
            "position_embeddings are not the tables of position_ids, and rectified attention cannot follow "
            "a change to them; remove the hook, or extend with method='yarn'",
            decoding=call.positions.shape[-1] == 1,
        )


def _unsupported_option(module: Any, options: dict[str, Any]) -> str | None:
    """Rectified attention adds nothing to its scores, and keeps no weights to return."""
    for name in _SCORE_OPTIONS:
        if options.get(name) is not None:
            return f"{name} was given"
    is_eager = module.config._attn_implementation != "sdpa"
    if is_eager and options.get("output_attentions", module.config.output_attentions):
        return "output_attentions=True"
    return None


def _check_call(module: Any, mask: Tensor | None, queries: int, keys: int, options: Any) -> Tensor | None:
    """Refuse all but causal attention with padding. Returns the keys that are not padding, if some are."""
    rule = (
        f"past the trained {module.rectified[0].start} tokens, and in a compiled graph, rectified attention is "
        "causal attention with padding and nothing else; "
    )
    fix = "extend with method='yarn'"
    is_sdpa = module.config._attn_implementation == "sdpa"
    if option := _unsupported_option(module, options):
        raise ValueError(f"{option}, but {rule}{fix}")
    if mask is None:
        # As in transformers: sdpa reads the call's flag, then the layer's, and eager only the mask.
        flag = options.get("is_causal")
        if queries > 1 and not (is_sdpa and (module.is_causal if flag is None else flag)):
            raise ValueError(f"is_causal=False, but {rule}{fix}")
        return None
    key_padding_mask, is_causal = read_mask(mask, queries, keys)
    require(
        is_causal,
        f"attention_mask, is_causal=False or position_ids that start again ask for another pattern, but {rule}"
        f"give packed documents a row each, or {fix}",
        decoding=queries == 1,
    )
    return None if may_read(key_padding_mask, queries == 1) and key_padding_mask.all() else key_padding_mask


def _cache_layer(call: LayerCall) -> Any:
    layers = getattr(call.cache, "layers", ())
    return layers[call.layer] if call.layer < len(layers) else None


def _cached_length(call: LayerCall, k: Tensor) -> int | Tensor:
    cache, layer = call.cache, call.layer
    if cache is None:
        return 0
    if "Quantized" in type(cache).__name__:
        raise ValueError(f"cache is a {type(cache).__name__}; rectified attention needs an unquantized one")
    held = getattr(_cache_layer(call), "keys", None)
    if held is not None and held.ndim == 4 and held.shape[-1] != k.shape[-1] + _POSITION_BYTES:
        raise ValueError(
            "cache holds keys that this model did not put there, as in prefix tuning, and rectified attention "
            "needs each key's position; start from an empty cache, or extend with method='yarn'"
        )
    return hf_compat.cached_length(cache, layer, call.cache_position)


def _update(call: LayerCall, k: Tensor, v: Tensor, keys: int) -> tuple[Tensor, Tensor, Tensor]:
    """All keys and values so far, and their positions.

    transformers' caches hold no positions, so each key carries its own in a few more channels, a byte each,
    which every dtype holds exactly. They then follow it through beam search, cropping and offloading.
    """
    positions = call.positions
    digits = positions.long().contiguous().view(torch.uint8).view(len(positions), 1, -1, _POSITION_BYTES)
    k, value_dim = torch.cat((k, digits.to(k).expand(*k.shape[:3], -1)), -1), v.shape[-1]
    if hf_compat.needs_equal_widths(call.cache, call.cache_position):
        v = torch.nn.functional.pad(v, (0, k.shape[-1] - value_dim))
    k, v = call.cache.update(k, v, call.layer, *call.update_args, **call.update_kwargs)
    if keys > k.shape[2]:  # a static cache returns its whole capacity, and a sliding one less than all
        raise ValueError(f"the cache keeps {k.shape[2]} of {keys} tokens; rectified attention needs them all")
    positions = k[:, 0, :keys, -_POSITION_BYTES:].to(torch.uint8).flatten().view(torch.long)
    return k[:, :, :keys, :-_POSITION_BYTES], v[:, :, :keys, :value_dim], positions.view(len(k), keys)
