"""Linear attention with rotary positions (Su et al. 2021, section 3.3)."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torch_rope.angles import compute_dtype
from torch_rope.attention.block import SelfAttention, head_width, split_heads
from torch_rope.attention.tokens import Tokens
from torch_rope.encodings import PositionEncoding

_CHUNK = 64
_Weigh = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class LinearAttention(SelfAttention):
    """Weighs values by phi(q).phi(k), with phi = elu + 1, so time and memory are linear in the length.

    The encoding acts on the numerator only: a rotated denominator could reach zero. The cache holds
    running sums, and does not grow.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        encoding: PositionEncoding | None = None,
        head_dim: int | None = None,
        causal: bool = False,
    ) -> None:
        head_dim = head_width(dim, num_heads, head_dim)
        super().__init__(dim, num_heads, head_dim, encoding, causal)
        if encoding is not None and (encoding.acts_on_scores or encoding.reads_length):
            raise ValueError(
                f"encoding={encoding!r} needs each score or each key, and linear attention keeps only sums; "
                "use an absolute encoding, or a rotary one with fixed frequencies"
            )
        self.head_dim = head_dim
        self.q_proj, self.k_proj, self.v_proj = (
            nn.Linear(dim, num_heads * head_dim, bias=False) for _ in range(3)
        )
        self.o_proj = nn.Linear(num_heads * head_dim, dim, bias=False)

    def _attend(self, x: Tensor, tokens: Tokens, encoding: PositionEncoding) -> Tensor:
        q, k, v = (
            split_heads(project(x), self.head_dim) for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        dtype, wide, seq, cache = v.dtype, compute_dtype(v.dtype), x.shape[1], tokens.cache
        with torch.autocast(x.device.type, enabled=False):  # sums over a long sequence outgrow half precision
            q, k, v = (side.contiguous().to(wide) for side in (q, k, v))
            q, k = F.elu(q) + 1, F.elu(k) + 1
            if tokens.real is not None:
                k = k * tokens.real[:, None, tokens.real.shape[1] - seq :, None]
            turned_q, turned_k = encoding.encode_qk(q, k, tokens.positions, tokens.offset)
            # The sums of k v^T and of k over the cached tokens, side by side.
            state = k.new_zeros(*k.shape[:2], self.head_dim, self.head_dim + 1)
            if cache is not None:
                cache.check_like([state])
                state = (cache.held() or [state])[0]
            weigh: _Weigh = _weigh_earlier if self.causal and seq != 1 else _weigh_all
            if tokens.documents is not None and seq:
                weigh = partial(_weigh_documents, weigh, tokens.documents)
            numerator, outer_sum = weigh(turned_q, turned_k, v, state[..., :-1])
            denominator, key_sum = weigh(q, k, torch.ones_like(v[..., :1]), state[..., -1:])
            if cache is not None:
                cache.replace([torch.cat((outer_sum, key_sum), -1)], seq)
                cache.real = tokens.real
            return (numerator / denominator.where(denominator > 0, 1.0)).to(dtype)


def _weigh_documents(
    weigh: _Weigh, documents: Tensor, q: Tensor, k: Tensor, v: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    sizes = torch.unique_consecutive(documents, return_counts=True)[1].tolist()
    pieces = zip(q.split(sizes, 2), k.split(sizes, 2), v.split(sizes, 2), strict=True)
    return torch.cat([weigh(*piece, state)[0] for piece in pieces], 2), state


def _weigh_all(q: Tensor, k: Tensor, v: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The sum of (q.k) v over all keys, and the new state."""
    state = state + k.mT @ v
    return q @ state, state


def _weigh_earlier(q: Tensor, k: Tensor, v: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Over keys up to each query: earlier chunks through their running sum, and its own chunk directly."""
    seq = q.shape[2]
    chunks = seq // _CHUNK + 2  # never 1, which torch.compile would treat as a case of its own
    q, k, v = (F.pad(x, (0, 0, 0, chunks * _CHUNK - seq)).unflatten(2, (chunks, _CHUNK)) for x in (q, k, v))
    states = torch.cat((state[:, :, None], k.mT @ v), 2).cumsum(2)
    out = q @ states[:, :, :-1] + (q @ k.mT).tril() @ v
    return out.flatten(2, 3).narrow(2, 0, seq), states[:, :, -1]
