"""The place where a layer attends. Its own code runs, and what it does with q and k comes to a `LayerCall`.

There are two ways in. A layer that asks transformers' registry for its attention function is given ours.
In any other, a torch function mode catches the call of SDPA, or else the product of q and k and its softmax.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from torch_rope._core.precision import compute_dtype
from torch_rope.integrations import hf_compat
from torch_rope.integrations.editing import View, globals_used, override, stock_class
from torch_rope.integrations.relay import by_name, replaced

# The global names through which a transformers layer finds its attention function.
REGISTRY, EAGER = "ALL_ATTENTION_FUNCTIONS", "eager_attention_forward"
CALL = "layer_call"  # the keyword that takes a `LayerCall` there

_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, Tensor.bmm)
_ADDED_PRODUCTS = (torch.baddbmm, Tensor.baddbmm)
_SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax)
_SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
_POSITION_BYTES = 8


@dataclass(frozen=True)
class Attention:
    """One request to attend, with (batch, heads, seq, width) tensors, and the layer's own way to serve it."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    causal: bool  # said by a flag, and not by the mask
    scale: float
    dropout: float
    options: dict[str, Any]  # all that an attention function of transformers was given besides
    stock: Callable[
        [Tensor, Tensor, Tensor, Tensor | None, bool], tuple[Tensor, Any]
    ]  # q, k, v, mask, causal
    implementation: str = "sdpa"


@dataclass(frozen=True)
class WrittenOut:
    """What a layer that writes attention out would do between its two products, so that `attend` can do it.

    The layer itself must be given no mask or bias, or zeros that broadcast. The weights that it returns mean nothing.
    """

    scale: float | None  # None reads it from the layer, which suits a probe and not a graph
    causal: bool
    mask: Tensor | None = None


class LayerCall:
    """One call of an attention module. A subclass says what becomes of its queries, keys and scores."""

    written_out: WrittenOut | None = None  # if set, `attend` serves a layer that writes attention out too

    def __init__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.module, self.args, self.kwargs = module, args, kwargs
        self.cache = hf_compat.find_cache(*args, *kwargs.values())
        self.has_attended = False

    def run(self, forward: Callable[..., Any], by_registry: bool, heads: int = 0) -> Any:
        """`heads` is for a layer that folds them into the batch."""
        args, kwargs = self.args, self.kwargs
        if self.cache is not None:
            args, kwargs = replaced(args, kwargs, self.cache, self._cache_view())
        if by_registry:
            result = forward(*args, **kwargs, **{CALL: self})
        else:
            with (CatchesAttention if self.written_out is None else TakesOverAttention)(self, heads):
                result = forward(*args, **kwargs)
        if not self.has_attended:
            raise ValueError(
                f"{type(self.module).__name__} attended in another way than when its encoding was changed, "
                "and so missed it; choose the attention implementation first, and then make the change"
            )
        return result

    def update_cache(self, cache: Any, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
        """In place of `cache.update`. It returns all keys and values so far."""
        return cache.update(k, v, *args, **kwargs)

    def attend(self, attention: Attention) -> tuple[Tensor, Any]:
        """The output, (batch, heads, seq, width), and the weights or None."""
        return attention.stock(attention.q, attention.k, attention.v, attention.mask, attention.causal)

    def before_product(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """With `before_softmax`, this stands for `attend` in a layer that writes attention out."""
        return q, k

    def before_softmax(self, scores: Tensor) -> Tensor:
        return scores

    def _cache_view(self) -> Any:
        own = getattr(self.cache, "self_attention_cache", self.cache)

        def update(*args: Any, **kwargs: Any) -> Any:
            return self.update_cache(own, *args, **kwargs)

        view = View(own, {"update": update})
        if own is self.cache:
            return view
        # A layer tells this kind of cache by its class.
        pair = object.__new__(type(self.cache))
        for name, value in vars(self.cache).items():
            setattr(pair, name, view if value is own else value)
        return pair


def uses_registry(module: nn.Module) -> bool:
    return {REGISTRY, EAGER} <= globals_used(stock_class(module)).keys()


def open_seam(
    module: nn.Module, mixin: type, by_registry: bool, bindings: dict[str, Any] | None = None
) -> None:
    """`mixin` makes a `LayerCall` in its forward, and runs it."""
    bindings = dict(bindings or {})
    if by_registry:
        bindings |= dict.fromkeys((REGISTRY, EAGER), Registry(globals_used(stock_class(module))[EAGER]))
    override(module, mixin, bindings)


@dataclass(frozen=True)
class Registry:
    """Stands for transformers' registry of attention functions, and for each function in it."""

    eager: Callable[..., Any]

    def get_interface(self, implementation: str, default: Any = None) -> Any:
        return self

    def __getitem__(self, implementation: str) -> Any:
        return self

    def __call__(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        **options: Any,
    ) -> Any:
        implementation = module.config._attn_implementation or "eager"
        function = self.eager if implementation == "eager" else hf_compat.attention_function(implementation)
        if CALL not in options:
            return function(module, query, key, value, attention_mask, **options)
        return _attend(function, implementation, module, query, key, value, attention_mask, options)


def _attend(
    function: Any,
    implementation: str,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    options: Any,
) -> tuple[Tensor, Any]:
    call = options.pop(CALL)
    flag = options.get("is_causal")
    flag = getattr(module, "is_causal", True) if flag is None else flag
    was_causal = bool(flag and attention_mask is None and implementation != "eager" and query.shape[2] > 1)

    def stock(q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool) -> tuple[Tensor, Any]:
        flags = {"is_causal": False} if was_causal and not causal else {}
        out, weights = function(module, q, k, v, mask, **{**options, **flags})
        return out.transpose(1, 2), weights

    scale = query.shape[-1] ** -0.5 if options.get("scaling") is None else options["scaling"]
    dropout = options.get("dropout") or 0.0
    call.has_attended = True
    out, weights = call.attend(
        Attention(
            query, key, value, attention_mask, was_causal, scale, dropout, options, stock, implementation
        )
    )
    return out.transpose(1, 2).contiguous(), weights  # some layers view it


class CatchesAttention(TorchFunctionMode):
    def __init__(self, call: LayerCall, heads: int) -> None:
        super().__init__()
        self.call, self.heads, self.scores_shape = call, heads, ()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention:
            return self._sdpa(by_name(_SDPA_ARGUMENTS, args, kwargs))
        if self.call.has_attended:
            pass
        elif self.scores_shape and function in _SOFTMAXES:
            self.call.has_attended = True
            scores = self.call.before_softmax(args[0].reshape(self.scores_shape))
            args = (scores.reshape(args[0].shape), *args[1:])
        elif not self.scores_shape and (found := operands(function, args, kwargs)) is not None:
            old_q, old_k, is_transposed = found
            q, k = self._by_head(old_q), self._by_head(old_k.mT if is_transposed else old_k)
            self.scores_shape = (*q.shape[:3], k.shape[2])  # type: ignore[assignment]
            q, k = self.call.before_product(q, k)
            args, kwargs = replaced(args, kwargs, old_q, q.reshape(old_q.shape))
            args, kwargs = replaced(args, kwargs, old_k, (k.mT if is_transposed else k).reshape(old_k.shape))
        return _traceable(function)(*args, **kwargs)

    def _by_head(self, x: Tensor) -> Tensor:
        return x if x.ndim == 4 else x.reshape(-1, self.heads, *x.shape[-2:])

    def _sdpa(self, given: dict[str, Any]) -> Tensor:
        shape = given["query"].shape
        q, k, v = [self._by_head(given[name]) for name in _SDPA_ARGUMENTS[:3]]
        mask, dropout = given.get("attn_mask"), given.get("dropout_p", 0.0)
        if mask is not None and len(shape) == 3 and mask.ndim == 3:
            mask = self._by_head(mask.expand(shape[0], -1, -1))
        elif mask is not None and mask.ndim < 4:
            mask = mask.view(*[1] * (4 - mask.ndim), *mask.shape)
        scale = shape[-1] ** -0.5 if given.get("scale") is None else given["scale"]
        options: dict[str, Any] = {"scale": scale, "enable_gqa": given.get("enable_gqa", False)}

        def stock(q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool) -> tuple[Tensor, Any]:
            return F.scaled_dot_product_attention(q, k, v, mask, dropout, causal, **options), None

        self.call.has_attended = True
        causal = given.get("is_causal", False)
        out = self.call.attend(Attention(q, k, v, mask, causal, scale, dropout, {}, stock))[0]
        return out if len(shape) == 4 else out.reshape(*shape[:-1], -1)


class TakesOverAttention(CatchesAttention):
    """The layer gets one column of ones for its scores, and the result of `attend` for its product with v."""

    def __init__(self, call: LayerCall, heads: int) -> None:
        super().__init__(call, heads)
        self.given: dict[str, Any] = {}  # the arguments of SDPA, as the layer's steps show them

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, given = kwargs or {}, self.given
        stated: Any = self.call.written_out
        if self.call.has_attended:
            pass
        elif "query" not in given:
            if (found := operands(function, args, kwargs)) is not None:
                q, k, is_transposed = found
                given["query"], given["key"] = q, k.mT if is_transposed else k
                dtype = compute_dtype(q.dtype)  # so that the scale is not rounded
                return q.new_full((*q.shape[:-1], 1), kwargs.get("alpha", 1.0), dtype=dtype)
        elif "scale" not in given:
            if function in _SOFTMAXES:
                given["scale"] = args[0].flatten()[0].item() if stated.scale is None else stated.scale
        elif function is F.dropout:
            rate, training = [*args[1:], *[kwargs[name] for name in ("p", "training") if name in kwargs]][:2]
            given["dropout_p"] = rate if training else 0.0
            return args[0]
        elif function in _PRODUCTS:
            weights, v = args
            q, k = given["query"].to(v.dtype), given["key"].to(v.dtype)  # some layers widen these two
            mask = None if stated.mask is None else stated.mask[..., : k.shape[-2]]  # version 4 adds a column
            rest = {"query": q, "key": k, "value": v, "attn_mask": mask, "is_causal": stated.causal}
            out = self._sdpa({**given, **rest}).reshape(*weights.shape[:-1], -1)
            return out * weights.to(out.dtype)  # ones, unless the layer has masked whole heads
        return _traceable(function)(*args, **kwargs)


def _traceable(function: Any) -> Any:
    """Under a mode, torch.compile cannot follow this one method."""
    return torch.unflatten if function is Tensor.unflatten else function


def operands(function: Any, args: Any, kwargs: Any) -> tuple[Tensor, Tensor, bool] | None:
    """If this may be the product of queries and keys: those, and whether the keys are transposed."""
    is_transposed = True
    if function in _PRODUCTS:
        pair = [*args, *kwargs.values()][:2]
    elif function in _ADDED_PRODUCTS:
        pair = [*args[1:], kwargs.get("batch1"), kwargs.get("batch2")]
        pair = [each for each in pair if each is not None][:2]
    elif function is torch.einsum and len(args) == 3 and isinstance(args[0], str):
        inputs, _, scores = args[0].replace(" ", "").partition("->")
        q, _, k = inputs.partition(",")
        if (q[:-2], q[-1], scores) != (k[:-2], k[-1], q[:-1] + k[-2:-1]):
            return None
        pair, is_transposed = list(args[1:]), False
    else:
        return None
    is_batched = len(pair) == 2 and pair[0].ndim == pair[1].ndim and pair[0].ndim in (3, 4)
    return (pair[0], pair[1], is_transposed) if is_batched else None


def is_softmax(function: Any) -> bool:
    return function in _SOFTMAXES


def layer_index(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """From the arguments of `cache.update` that follow the keys and values."""
    return args[0] if args else kwargs["layer_idx"]


def update_with_positions(
    cache: Any, k: Tensor, v: Tensor, positions: Tensor, pads_values: bool, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """`cache.update`, which also returns the position of each key, (batch, keys).

    transformers' caches hold no positions, so each key carries its own in a few more channels, a byte each,
    which every dtype holds exactly. They then follow it through beam search, cropping and offloading.
    """
    if "Quantized" in type(cache).__name__:
        raise ValueError(f"cache is a {type(cache).__name__}; this encoding needs an unquantized one")
    held = getattr(hf_compat.cache_layer(cache, layer_index(args, kwargs)), "keys", None)
    if held is not None and held.ndim == 4 and held.shape[-1] != k.shape[-1] + _POSITION_BYTES:
        raise ValueError(
            "cache holds keys that this model did not put there, as in prefix tuning, and this encoding "
            "needs each key's position; start from an empty cache, or use a rotary encoding alone, as "
            "extend_context(method='yarn') does"
        )
    if positions.is_floating_point():
        raise ValueError(f"position_ids are {positions.dtype}; with a cache, this encoding needs integers")
    digits = positions.long().contiguous().view(torch.uint8).view(len(positions), 1, -1, _POSITION_BYTES)
    k, value_dim = torch.cat((k, digits.to(k).expand(*k.shape[:3], -1)), -1), v.shape[-1]
    k, v = cache.update(k, F.pad(v, (0, k.shape[-1] - value_dim)) if pads_values else v, *args, **kwargs)
    positions = k[:, 0, :, -_POSITION_BYTES:].to(torch.uint8).flatten().view(torch.long)
    return k[..., :-_POSITION_BYTES], v[..., :value_dim], positions.view(len(k), -1)
