"""Encodings that add one row per position to the input."""

from torch import Tensor

from torch_rope.checks import describe
from torch_rope.encodings.base import PositionEncoding, check_fits
from torch_rope.position_inputs import MAX_OFFSET, Offset, resolve_positions
from torch_rope.tracing import distributed_like, is_eager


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
        rows = None
        if positions is None and type(offset) is int and is_eager() and abs(offset) <= MAX_OFFSET:
            rows = self._consecutive_rows(offset, x)
        if rows is None:
            batch = x.shape[0] if x.ndim == 3 else 1
            rows = self._rows_for(
                resolve_positions(positions, offset, batch, x.shape[-2], x.device, self.num_axes), x
            )
            rows = rows[0] if rows.ndim > x.ndim else rows
        return self._add(x, distributed_like(rows, x))

    def _consecutive_rows(self, start: int, x: Tensor) -> Tensor | None:
        """The rows from `start` as a slice of a table, where there is one."""
        return None

    def _rows_for(self, positions: Tensor, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _add(self, x: Tensor, rows: Tensor) -> Tensor:
        total = x + rows
        return total if total.dtype is x.dtype else total.to(x.dtype)

    def check_attention(self, dim: int, num_heads: int, head_dim: int, causal: bool) -> None:
        check_fits(self, "dim", dim)

    def encode_input(self, x: Tensor, positions: Tensor | None, offset: Offset) -> Tensor:
        encoded: Tensor = self(x, positions, offset=offset)
        return encoded
