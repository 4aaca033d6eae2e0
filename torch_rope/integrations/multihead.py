"""`nn.MultiheadAttention` with a position encoding: the same arguments, weights and results."""

import math
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from torch_rope._core.compat import remove_pre_hook
from torch_rope.encodings import AbsoluteEncoding, PositionEncoding
from torch_rope.integrations.editing import override, restore, stock_class
from torch_rope.integrations.guards import require
from torch_rope.integrations.layers import Layer, SwappedCall


def add_rows(encoding: AbsoluteEncoding, x: Tensor, batch_first: bool) -> Tensor:
    return encoding(x) if batch_first or x.ndim == 2 else encoding(x.transpose(0, 1)).transpose(0, 1)


class AddsToInputs(nn.MultiheadAttention):
    """Attends over `x + rows`."""

    position_encoding: AbsoluteEncoding

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        _check_self_attention(query, key, value)
        encoded = add_rows(self.position_encoding, query, self.batch_first)
        key, value = (
            encoded if x is query else add_rows(self.position_encoding, x, self.batch_first)
            for x in (key, value)
        )
        return super().forward(encoded, key, value, *args, **kwargs)


class RotatesHeads(nn.MultiheadAttention):
    """Rotates queries and keys, or adds a bias. torch's own routine has no opening for either."""

    position_encoding: PositionEncoding
    _may_be_cross_attention = False

    @property
    def _swapped(self) -> tuple[Layer, PositionEncoding]:
        return vars(self).get("_encoded") or (Layer(self.num_heads, self.head_dim), self.position_encoding)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        _check_self_attention(query, key, value)
        if self._may_be_cross_attention and key is not query:
            require(
                key.shape == query.shape and (key == query).all(),
                "key is not query, so this may be cross-attention, which takes no such encoding; call swap "
                "on each self-attention module by itself, and not on the module that holds them",
            )
        batched = query.ndim == 3
        tokens = ("batch seq" if self.batch_first else "seq batch") if batched else "seq"
        heads = f"{'batch' if batched else '1'} heads seq channels"
        q, k, v = (
            rearrange(x, f"{tokens} (heads channels) -> {heads}", heads=self.num_heads)
            for x in self._project(query, key, value)
        )
        call = SwappedCall(self, (), {})
        q, k = call.before_product(q, k)
        dropout = self.dropout if self.training else 0.0
        # As in torch, is_causal vouches for attn_mask, which then need not be read.
        only_causal = (
            is_causal and key_padding_mask is None and not need_weights and not call.encoding.acts_on_scores
        )
        bias = None if only_causal else _bias(attn_mask, key_padding_mask, is_causal, q)
        if call.encoding.acts_on_scores:
            bias = call.before_softmax(q.new_zeros(()) if bias is None else bias)
        weights = None
        if need_weights:
            scores = q @ k.mT / math.sqrt(self.head_dim)
            weights = functional.dropout((scores if bias is None else scores + bias).softmax(-1), dropout)
            mixed = weights.to(v.dtype) @ v
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights[0]
        else:
            mixed = functional.scaled_dot_product_attention(q, k, v, bias, dropout, only_causal)
        mixed = rearrange(mixed, f"{heads} -> {tokens} (heads channels)")
        return self.out_proj(mixed), weights

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        if self.in_proj_weight is None:
            weights = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        elif query is key and key is value:
            return functional.linear(query, self.in_proj_weight, self.in_proj_bias).chunk(3, -1)
        else:
            weights = self.in_proj_weight.chunk(3)
        biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return tuple(
            functional.linear(*each) for each in zip((query, key, value), weights, biases, strict=True)
        )


def take_over_heads(
    attention: Any, name: str, encoding: PositionEncoding | None, layer: Layer | None = None
) -> None:
    """With a `layer`, the stack holds the encoding. Without, the attention does."""
    if encoding is None:
        return
    if stock_class(attention).forward is not nn.MultiheadAttention.forward:
        raise ValueError(f"{name or 'model'} has a forward of its own; apply the encoding to q and k there")
    if attention.bias_k is not None or attention.add_zero_attn:
        raise ValueError(
            f"{name or 'model'} has add_bias_kv or add_zero_attn, whose extra key has no position"
        )
    if layer is None:
        attention.position_encoding = encoding
    else:
        attention._encoded = layer, encoding
    attention.register_forward_pre_hook(_avoid_fused_path)
    override(attention, RotatesHeads)


def release_heads(module: nn.Module) -> None:
    if isinstance(module, RotatesHeads):
        if not vars(module).pop("_encoded", None):
            del module.position_encoding
        remove_pre_hook(module, _avoid_fused_path)
        restore(module)


def _avoid_fused_path(module: nn.Module, args: tuple[Tensor, ...]) -> None:
    """In eval mode an encoder layer skips its attention's forward, unless one of its modules has a hook."""


def _check_self_attention(query: Tensor, key: Tensor, value: Tensor) -> None:
    if query.is_nested:
        raise ValueError(
            "query is a nested tensor, which swapped attention does not take; swap the whole "
            "nn.TransformerEncoder, or build it with enable_nested_tensor=False"
        )
    if query.ndim not in (2, 3) or not query.shape[:-1] == key.shape[:-1] == value.shape[:-1]:
        raise ValueError(
            f"query, key and value have shapes {[tuple(x.shape) for x in (query, key, value)]}, but swapped "
            "attention is self-attention over one sequence; leave cross-attention unswapped"
        )


def _bias(
    attn_mask: Tensor | None, key_padding_mask: Tensor | None, is_causal: bool, q: Tensor
) -> Tensor | None:
    """torch.nn's masks, in which True hides a key, as one term to add to the scores."""
    batch, heads, seq, _ = q.shape
    if attn_mask is None and is_causal:
        attn_mask = torch.ones(seq, seq, dtype=torch.bool, device=q.device).triu(1)
    bias = None
    if attn_mask is not None:
        bias = _additive("attn_mask", attn_mask, [(seq, seq), (batch * heads, seq, seq)], q)
        bias = bias.unflatten(0, (batch, heads)) if bias.ndim == 3 else bias
    if key_padding_mask is not None:
        shapes = [(batch, seq), (seq,)] if batch == 1 else [(batch, seq)]
        padding = _additive("key_padding_mask", key_padding_mask, shapes, q).reshape(batch, 1, 1, seq)
        bias = padding if bias is None else bias + padding
    return bias


def _additive(name: str, mask: Tensor, shapes: list[Any], q: Tensor) -> Tensor:
    if tuple(mask.shape) not in shapes:
        raise ValueError(f"{name} has shape {tuple(mask.shape)}; expected {' or '.join(map(str, shapes))}")
    if mask.dtype is torch.bool:
        return torch.zeros_like(mask, dtype=q.dtype).masked_fill(mask, -math.inf)
    if not mask.is_floating_point():
        raise TypeError(f"{name} is {mask.dtype}; expected booleans, True to hide a key, or floats to add")
    return mask.to(q.dtype)
