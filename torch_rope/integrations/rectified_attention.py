"""Rectified attention inside a transformers attention layer.

The layer keeps its own projections and norms. Its rotary function and its cache update do nothing, and its
attention function is ours, which encodes, caches and attends.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_rope._core.compat import can_wait_for
from torch_rope.attention.core import attend
from torch_rope.attention.visibility import Visibility
from torch_rope.encodings import Rectified
from torch_rope.integrations.editing import View
from torch_rope.integrations.rotary_functions import FusedRotation

_POSITION_BYTES = 8
_CHECKED_ROWS = 32


class Call:
    """What a layer was called with and does not pass on to its attention function."""

    def __init__(self, cache: Any, positions: Tensor | None) -> None:
        self.cache, self.positions = cache, positions
        self.layer: int | None = None

    def defer(self, k: Tensor, v: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """In place of the cache's `update`, which must wait until the keys are encoded."""
        self.layer = layer_idx
        return k, v


class DefersCaching:
    """Goes ahead of a stock attention class."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        cache = next((each for each in (*args, *kwargs.values()) if hasattr(each, "get_seq_length")), None)
        call = Call(cache, kwargs.get("position_ids"))
        if cache is not None:
            idle = View(cache, {"update": call.defer})
            args = tuple(idle if each is cache else each for each in args)
            kwargs = {name: idle if each is cache else each for name, each in kwargs.items()}
        return super().forward(*args, **kwargs, rectified_call=call)  # type: ignore[misc]


@dataclass(frozen=True)
class Unrotated:
    """Takes the arguments of a rotary function, and returns its inputs."""

    rotation: FusedRotation

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        q, k, _ = self.rotation.bind(args, kwargs)
        return q if k is None else (q, k)


@dataclass(frozen=True)
class OneFunction:
    """Stands in for transformers' registry of attention functions."""

    function: Any

    def get_interface(self, implementation: str, default: Any) -> Any:
        if implementation not in ("sdpa", "eager"):
            raise ValueError(
                f"attn_implementation={implementation!r}, but rectified attention reads the masks of 'sdpa' "
                "and 'eager' only; call model.set_attn_implementation('sdpa')"
            )
        return self.function


def rectified_attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    *,
    rectified_call: Call,
    scaling: float | None = None,
    dropout: float = 0.0,
    **unused: Any,
) -> tuple[Tensor, None]:
    encoding: Rectified = module.rectified[0]
    positions = rectified_call.positions
    if positions is None or positions.is_floating_point():
        raise ValueError("rectified attention needs position_ids, as integers")
    q, k = encoding.encode_qk(q, k, positions, 0)
    if rectified_call.cache is not None:
        k, v, positions = _update(rectified_call.cache, rectified_call.layer, k, v, positions)
    seen = Visibility(
        True, key_padding_mask=real_keys(attention_mask, q.shape[2], k.shape[2]), positions=positions
    )
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    # Under autocast, a norm can leave q and k wider than v.
    return attend(q.to(v.dtype), k.to(v.dtype), v, seen, scale, encoding, dropout).transpose(1, 2), None


def real_keys(mask: Tensor | None, queries: int, keys: int) -> Tensor | None:
    """From transformers' (batch, 1, queries, keys) mask to the keys that are not padding, (batch, keys)."""
    if mask is None:
        return None
    past = keys - queries
    real = _visible(torch.cat((mask[:, 0, -1, :past], mask[:, 0, :, past:keys].diagonal(0, 1, 2)), -1))
    if not can_wait_for(real):
        return real
    # Any other pattern shows in some of these rows, and reading them all would take quadratic time.
    rows = torch.linspace(past, keys - 1, min(queries, _CHECKED_ROWS), device=mask.device).long()
    expected = real[:, None] & (torch.arange(keys, device=mask.device) <= rows[:, None])
    sample = mask[:, 0, rows - past, :keys]
    is_biased = sample.is_floating_point() and ((sample != 0) & (sample > -1e4)).any()
    if mask.shape[1] != 1 or is_biased or (_visible(sample) != expected)[real[:, rows]].any():
        raise ValueError(
            "attention_mask is not a causal mask with padding, the only kind that rectified attention takes; "
            "give packed documents a row each"
        )
    return None if real.all() else real


def _visible(mask: Tensor) -> Tensor:
    return mask if mask.dtype is torch.bool else mask == 0


def _update(cache: Any, layer: Any, k: Tensor, v: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """All keys and values so far, and their positions.

    transformers' caches hold no positions, so each key carries its own in a few more channels, a byte each,
    which every dtype holds exactly. They then follow it through beam search, cropping and offloading.
    """
    if "Quantized" in type(cache).__name__:
        raise ValueError(f"cache is a {type(cache).__name__}; rectified attention needs an unquantized one")
    digits = positions.long().contiguous().view(torch.uint8).view(len(positions), 1, -1, _POSITION_BYTES)
    k, v = cache.update(torch.cat((k, digits.to(k).expand(*k.shape[:3], -1)), -1), v, layer)
    used = int(cache.get_seq_length(layer))  # a static cache returns its whole capacity
    if used > k.shape[2]:
        raise ValueError(f"the cache keeps {k.shape[2]} of {used} tokens; rectified attention needs them all")
    positions = k[:, 0, :used, -_POSITION_BYTES:].to(torch.uint8).flatten().view(torch.long)
    return k[:, :, :used, :-_POSITION_BYTES], v[:, :, :used], positions.view(len(k), used)
