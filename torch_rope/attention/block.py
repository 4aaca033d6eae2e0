"""The attention block."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_rope._core.checks import check_int, check_number
from torch_rope.attention.cache import KVCache, all_or_nothing
from torch_rope.attention.core import attend
from torch_rope.attention.tokens import Tokens, encode_with_lengths, locate
from torch_rope.encodings import PositionEncoding

_NO_ENCODING = PositionEncoding()


class SelfAttention(nn.Module):
    """What every block here shares: its call, its encoding and its output projection."""

    o_proj: nn.Linear

    def __init__(
        self,
        dim: int,
        num_heads: int,
        head_dim: int,
        encoding: PositionEncoding | None,
        causal: bool,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.dim, self.num_heads, self.causal = (
            check_int("dim", dim),
            check_int("num_heads", num_heads),
            causal,
        )
        if encoding is not None:
            if not isinstance(encoding, PositionEncoding):
                raise TypeError(
                    f"encoding={encoding!r} must be a PositionEncoding, such as RotaryEmbedding({head_dim})"
                )
            encoding.check_attention(dim, num_heads, head_dim, causal)
        self.encoding = encoding
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout={dropout} must be at least 0 and less than 1")
        self.dropout = dropout

    def forward(
        self,
        x: Tensor,
        positions: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        cache: KVCache | None = None,
    ) -> Tensor:
        """Attend over `x`, which is (batch, seq, dim).

        `attention_mask` is (batch, cached + seq), with 1 for a real token. `cu_seqlens` is 0, then the
        running total of the lengths of the documents packed into `x`. Without `positions`, these decide them.
        """
        encoding = self.encoding or _NO_ENCODING
        if (
            not isinstance(cache, KVCache) or torch.compiler.is_dynamo_compiling()
        ):  # a graph changes it at its end
            return self._output(
                x, locate(x, self.dim, positions, attention_mask, cu_seqlens, cache, encoding), encoding
            )
        with all_or_nothing([cache]):
            tokens = locate(x, self.dim, positions, attention_mask, cu_seqlens, cache, encoding)
            cache.claim(self)
            return self._output(x, tokens, encoding)

    def _output(self, x: Tensor, tokens: Tokens, encoding: PositionEncoding) -> Tensor:
        encoded = encoding.encode_input(tokens.without_padding(tokens.x), tokens.positions, tokens.offset)
        heads = self._attend(encoded, tokens, encoding).transpose(1, 2).flatten(2)
        out: Tensor = self.o_proj(tokens.without_padding(heads))  # so that every route agrees there too
        return out if tokens.documents is None else out.view(x.shape)

    def _attend(self, x: Tensor, tokens: Tokens, encoding: PositionEncoding) -> Tensor:
        """Each head's output, (batch, heads, seq, width)."""
        raise NotImplementedError

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if f"{prefix}rotary_emb.inv_freq" in state_dict:  # early Llama checkpoints; the encoding checks it
            state_dict[f"{prefix}encoding.inv_freq"] = state_dict.pop(f"{prefix}rotary_emb.inv_freq")
        super()._load_from_state_dict(state_dict, prefix, *args)


class Attention(SelfAttention):
    """Multi-head self-attention with any position encoding. It loads Llama, Mistral and Qwen weights as they are.

    With `sliding_window`, a token sees those fewer than that many tokens away. `scale` multiplies the
    scores, and defaults to 1 / sqrt(head_dim).

    >>> import torch
    >>> from torch_rope import RotaryEmbedding
    >>> attn, cache = Attention(64, 4, encoding=RotaryEmbedding(16), causal=True), KVCache()
    >>> x = torch.randn(1, 6, 64)
    >>> prompt, step = attn(x[:, :5], cache=cache), attn(x[:, 5:], cache=cache)
    >>> torch.allclose(step, attn(x)[:, 5:], atol=1e-6)
    True
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        encoding: PositionEncoding | None = None,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        causal: bool = False,
        qk_norm: bool = False,
        norm_eps: float = 1e-6,
        sliding_window: int | None = None,
        qkv_bias: bool = False,
        out_bias: bool = False,
        dropout: float = 0.0,
        scale: float | None = None,
    ) -> None:
        head_dim = head_width(dim, num_heads, head_dim)
        super().__init__(dim, num_heads, head_dim, encoding, causal, dropout)
        self.head_dim = head_dim
        self.num_kv_heads = num_heads if num_kv_heads is None else check_int("num_kv_heads", num_kv_heads)
        if num_heads % self.num_kv_heads:
            raise ValueError(f"num_kv_heads={num_kv_heads} must divide num_heads={num_heads}")
        self.sliding_window = None if sliding_window is None else check_int("sliding_window", sliding_window)
        self.scale = head_dim**-0.5 if scale is None else check_number("scale", scale)
        self.q_proj = nn.Linear(dim, num_heads * head_dim, bias=qkv_bias)
        self.k_proj = nn.Linear(dim, self.num_kv_heads * head_dim, bias=qkv_bias)
        self.v_proj = nn.Linear(dim, self.num_kv_heads * head_dim, bias=qkv_bias)
        self.o_proj = nn.Linear(num_heads * head_dim, dim, bias=out_bias)
        self.q_norm = nn.RMSNorm(head_dim, norm_eps) if qk_norm else None
        self.k_norm = nn.RMSNorm(head_dim, norm_eps) if qk_norm else None

    @classmethod
    def from_config(cls, source: Any, *, layer: int | str = 0) -> "Attention":
        """One layer's attention from a Hugging Face config, with new weights. Absolute encodings are left out."""
        from torch_rope.config import attention_from_config

        return attention_from_config(source, layer=layer)

    def _attend(self, x: Tensor, tokens: Tokens, encoding: PositionEncoding) -> Tensor:
        q, k, v = [
            split_heads(project(x), self.head_dim) for project in (self.q_proj, self.k_proj, self.v_proj)
        ]
        slot = None if tokens.cache is None or tokens.captured else tokens.cache.key_slot(k.shape[2])
        q, k = encoding.encode_qk(q, k, tokens.positions, tokens.offset, self.q_norm, self.k_norm, slot)
        (k, v), visibility, positions = tokens.with_cache([k, v], q, self, encoding, self.sliding_window)
        if encoding.reads_length:
            q, k = encode_with_lengths(encoding, q, k, positions, visibility)
        scale = self.scale * encoding.softmax_scale_factor
        return attend(q, k, v, visibility, scale, encoding, self.dropout if self.training else 0.0)

    def extra_repr(self) -> str:
        names = ("num_heads", "num_kv_heads", "head_dim", "causal", "sliding_window")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


def head_width(dim: int, num_heads: int, head_dim: int | None) -> int:
    if head_dim is not None:
        return check_int("head_dim", head_dim)
    if check_int("dim", dim) % check_int("num_heads", num_heads):
        raise ValueError(f"num_heads={num_heads} must divide dim={dim}, unless head_dim is given")
    return dim // num_heads


def split_heads(x: Tensor, width: int) -> Tensor:
    """(batch, seq, heads * width) as (batch, heads, seq, width)."""
    return torch.unflatten(x, -1, (-1, width)).transpose(1, 2)
