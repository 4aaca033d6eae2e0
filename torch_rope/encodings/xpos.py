"""xPos (Sun et al. 2023): rotary, with each pair's share of the score decaying over distance."""

import torch
from torch import Tensor

from torch_rope.angles import compute_dtype
from torch_rope.checks import check_number
from torch_rope.encodings.rotary import RotaryEmbedding
from torch_rope.encodings.wrapped import WrappedRotary
from torch_rope.tracing import is_transformed

_MAX_EXPONENT = 36.0  # the product of two such factors still fits in float32


class XPos(WrappedRotary):
    """Pair i's term of the score shrinks by zeta_i ** (distance / scale_base). For causal attention.

    zeta_i is (2i / head_dim + gamma) / (1 + gamma). The usual form scales q and k by powers of their own
    positions, which overflows. Here the powers count from the middle of each block of queries.
    """

    _settings = ("scale_base", "gamma")

    def __init__(
        self,
        head_dim: int,
        theta: float = 10_000.0,
        *,
        scale_base: float = 512.0,
        gamma: float = 0.4,
        interleaved: bool = False,
    ) -> None:
        super().__init__(RotaryEmbedding(head_dim, theta, interleaved=interleaved))
        self.scale_base, self.gamma = check_number("scale_base", scale_base), check_number("gamma", gamma)

    def encode_scores(
        self, q: Tensor, k: Tensor, q_positions: Tensor, k_positions: Tensor, scale: float
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        wide, pairs = compute_dtype(q.dtype), self.head_dim // 2
        zeta = (torch.arange(pairs, device=q.device, dtype=wide) / pairs + self.gamma) / (1 + self.gamma)
        rates = zeta.log() / self.scale_base
        rates = rates.repeat_interleave(2) if self.rope.interleaved else rates.repeat(2)
        middle = (q_positions.amin(-1, keepdim=True) + q_positions.amax(-1, keepdim=True)) // 2
        q_exponents = (q_positions - middle).to(wide)[:, None, :, None] * rates
        k_exponents = (middle - k_positions).to(wide)[:, None, :, None] * rates
        if not is_transformed():  # vmap has no assertions; there, an overflow shows as NaN
            torch._assert_async(
                (q_exponents[..., 0].abs() <= _MAX_EXPONENT).all(),
                "XPos: the positions of neighbouring queries are too far apart for float32; raise scale_base",
            )
        dtype = wide if q.dtype is torch.float16 else q.dtype  # float16 lacks the range
        return (
            (q * q_exponents.exp()).to(dtype),
            (k * k_exponents.clamp(max=_MAX_EXPONENT).exp()).to(dtype),
            None,
        )
