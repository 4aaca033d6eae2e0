"""Rectified RoPE (Su 2023): long distances are folded back into the trained range."""

import torch
from torch import Tensor, nn

from torch_rope._core.checks import check_int, check_number
from torch_rope._core.compat import has_hooks
from torch_rope._core.inputs import Offset, resolve_positions
from torch_rope._core.precision import widest_float
from torch_rope.encodings.rotary import RotaryEmbedding
from torch_rope.encodings.wrapped import WrappedRotary
from torch_rope.rotation.dispatch import normalized


class Rectified(WrappedRotary):
    """Rotary encoding that folds long distances back into the trained range (Su 2023), for causal `Attention`.

    A score is one of two dot products, near or far. Keys are cached in their far form.

    Args:
        rope: The plain encoding. It must have one axis, and no rule that depends on the length.
        window: Distances below this are kept.
        group: A larger distance d counts as window + (d - window) / group. By default, it counts as `window`.
        start: Queries at positions below this use plain `rope`, so that short input stays exactly as it was.

    Examples:
        >>> from torch_rope import Attention
        >>> encoding = Rectified(RotaryEmbedding(16), 512, start=1024)
        >>> Attention(64, 4, encoding=encoding, causal=True)(torch.randn(1, 5, 64)).shape
        torch.Size([1, 5, 64])
    """

    has_far_keys = stateless = True
    _settings = ("window", "group", "start")

    def __init__(
        self, rope: RotaryEmbedding, window: int, *, group: float | None = None, start: int = 0
    ) -> None:
        if not isinstance(rope, RotaryEmbedding) or rope.reads_length or rope.num_axes > 1:
            raise ValueError(
                f"rope={rope!r} must be a RotaryEmbedding with one axis and no length-dependent rule"
            )
        super().__init__(rope)
        self.window, self.start = check_int("window", window), check_int("start", start, minimum=0)
        self.group = None if group is None else check_number("group", group)

    def encode_qk(
        self,
        q: Tensor,
        k: Tensor,
        positions: Tensor | None,
        offset: Offset,
        q_norm: nn.Module | None = None,
        k_norm: nn.Module | None = None,
        k_out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Unrotated queries and far keys."""
        q, k = normalized(q, q_norm), normalized(k, k_norm)
        if self.rope.learnable and has_hooks(self.rope):
            raise ValueError(
                "rope has learnable frequencies and hooks, as from pruning, offloading or FSDP. Rectified moves "
                "keys outside a call of it, where those would not run; apply them to the attention block instead"
            )
        if self.group is None and self.rope.attention_factor == 1 and self.rope.is_plain():
            return q, k
        positions = resolve_positions(positions, offset, k.shape[0], k.shape[2], k.device)
        return q, self.rope.encode_k(k, self._slowed(positions))

    def is_far(self, q_positions: Tensor, k_positions: Tensor) -> Tensor:
        """For positions that broadcast against each other."""
        far = k_positions <= q_positions - self.window
        return far & (q_positions >= self.start) if self.start else far

    def near_queries(self, q: Tensor, positions: Tensor) -> Tensor:
        return self.rope.encode_q(q, positions)

    def far_queries(self, q: Tensor, positions: Tensor) -> Tensor:
        past_window = positions if self.group is None else positions - self.window
        return self.rope.encode_q(q, self._slowed(past_window), offset=self.window)

    def near_keys(self, far_keys: Tensor, positions: Tensor) -> Tensor:
        return self.rope.shift(
            far_keys, positions if self.group is None else positions - self._slowed(positions)
        )

    def _slowed(self, positions: Tensor) -> Tensor:
        if self.group is None:
            return torch.zeros_like(positions)
        return widest_float(positions) / self.group
