"""Encodings that add one row per position to the input."""

from torch import Tensor

from torch_rope._core.checks import describe
from torch_rope._core.compat import distributed_like, is_eager
from torch_rope._core.inputs import MAX_OFFSET, Offset, check_positions, resolve_positions
from torch_rope.encodings.base import PositionEncoding, check_fits


class AbsoluteEncoding(PositionEncoding):
    """x + rows. A subclass says what the rows are."""

    dim: int

    def forward(self, x: Tensor, positions: Tensor | None = None, *, offset: Offset = 0) -> Tensor:
        """Add the rows of `positions + offset` to `x`, which is (batch, seq, dim) or (seq, dim)."""
        if (
            not isinstance(x, Tensor)
            or not x.is_floating_point()
            or not 2 <= x.ndim <= 3
            or x.shape[-1] != self.dim
        ):
            raise ValueError(
                f"x is {describe(x)}; expected floating-point (batch, seq, dim) with dim={self.dim}"
            )
        if type(offset) is not int or abs(offset) > MAX_OFFSET:
            positions = resolve_positions(positions, offset, *_batch_and_seq(x), x.device, self.num_axes)
            offset = 0
        elif positions is not None:
            check_positions(positions, *_batch_and_seq(x), self.num_axes)
        rows = self._consecutive_rows(offset, x) if positions is None and is_eager() else None
        if rows is not None:
            total = x + distributed_like(rows, x)
        else:
            if positions is None or not is_eager() or offset != 0 or positions.device != x.device:
                positions = resolve_positions(positions, offset, *_batch_and_seq(x), x.device, self.num_axes)
            rows = self._rows_for(positions, x)
            rows = distributed_like(rows[0] if rows.ndim > x.ndim else rows, x)
            reusable = is_eager() and type(x) is Tensor and rows.shape == x.shape and rows.dtype is x.dtype
            total = rows.add_(x) if reusable else x + rows
        return total if total.dtype is x.dtype else total.to(x.dtype)

    def _consecutive_rows(self, start: int, x: Tensor) -> Tensor | None:
        """The rows from `start` as a slice of a table, where there is one."""
        return None

    def _rows_for(self, positions: Tensor, x: Tensor) -> Tensor:
        """A new tensor."""
        raise NotImplementedError

    def check_attention(self, dim: int, num_heads: int, head_dim: int, causal: bool) -> None:
        check_fits(self, "dim", dim)

    def encode_input(self, x: Tensor, positions: Tensor | None, offset: Offset) -> Tensor:
        encoded: Tensor = self(x, positions, offset=offset)
        return encoded


def _batch_and_seq(x: Tensor) -> tuple[int, int]:
    return x.shape[0] if x.ndim == 3 else 1, x.shape[-2]
