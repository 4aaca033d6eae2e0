"""Exact tables in place of those of a transformers rotary module.

The replacement returns cos and sin in the stock shape and dtype, so any code can use them. They also carry
the unrounded rows as an attribute, which `rotary_functions.py` hands to the kernel. A table that the model
slices, negates or moves loses the attribute and goes through the model's own arithmetic.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from torch_rope._core.angles import CosSin, compute_dtype
from torch_rope.encodings import RotaryEmbedding

# Where a pair's value stands in a row: in both halves, twice in succession, once, or as cos + i sin.
Layout = Literal["halves", "neighbours", "single", "complex"]
REAL_LAYOUTS: tuple[Layout, ...] = ("halves", "neighbours", "single")
EVERY_LAYER = "all"


class Origin(NamedTuple):
    """What a table was made from."""

    layout: Layout
    rows: CosSin


def origin_of(table: Tensor) -> Origin | None:
    return getattr(table, "torch_rope_origin", None)


def spread(rows: CosSin, layout: Layout) -> tuple[Tensor, ...]:
    """From one value per pair to new tables in a stock layout."""
    if layout == "complex":
        return (torch.complex(*rows),)
    if layout == "neighbours":
        return tuple(row.repeat_interleave(2, -1) for row in rows)
    return tuple(torch.cat((row, row), -1) if layout == "halves" else row.clone() for row in rows)


def gather(tables: tuple[Tensor, ...], layout: Layout) -> CosSin:
    """The inverse of `spread`."""
    if layout == "complex":
        return CosSin(tables[0].real, tables[0].imag)
    columns = {"halves": slice(tables[0].shape[-1] // 2), "neighbours": slice(0, None, 2)}
    return CosSin(*(table[..., columns.get(layout, slice(None))] for table in tables))


@dataclass(frozen=True)
class Form:
    """How a stock module takes its positions and returns its tables."""

    layout: Layout
    sine_first: bool
    follows_dtype: bool  # if not, the tables are float32 whatever the model's dtype
    num_axes: int = 1
    axes_last: bool = False  # (tokens, axes) as in vision towers, not (axes, batch, seq)


class ExactTables(nn.Module):
    """The tables of one layer type.

    Where the config does not explain the stock module, its frequencies and attention factor are measured.
    """

    def __init__(self, encoding: RotaryEmbedding, form: Form, measured_factor: float | None = None) -> None:
        super().__init__()
        self.encoding, self.form = encoding, form
        self.measured, self.gain = measured_factor is not None, measured_factor or 1.0

    def make(self, x: Tensor, position_ids: Tensor) -> Any:
        form, positions = self.form, position_ids.to(x.device)
        rows = self._rows(positions, compute_dtype(x.dtype))
        tables = spread(rows, form.layout)
        if form.follows_dtype and x.dtype is not rows.cos.dtype:
            tables = tuple(table.to(x.dtype) for table in tables)
        for table in tables:
            table.torch_rope_origin = Origin(form.layout, rows)  # type: ignore[attr-defined]
        if form.layout == "complex":
            return tables[0]
        return tables[::-1] if form.sine_first else tables

    def _rows(self, positions: Tensor, dtype: torch.dtype) -> CosSin:
        form, encoding = self.form, self.encoding
        # transformers takes one length for the whole batch.
        length = positions.max() + 1 if encoding.reads_length else None
        if form.num_axes == 1 and positions.ndim == 2:
            cos, sin = encoding.cos_sin(positions, length=length, dtype=dtype)
        else:
            by_axis = self._axes_first(positions)
            flat = by_axis.reshape(form.num_axes, 1, -1)[: encoding.num_axes]
            rows = encoding.cos_sin(flat, length=length, dtype=dtype)
            cos, sin = (row.view(*by_axis.shape[1:], row.shape[-1]) for row in rows)
        return CosSin(cos, sin) if self.gain == 1 else CosSin(cos * self.gain, sin * self.gain)

    def _axes_first(self, positions: Tensor) -> Tensor:
        if self.form.axes_last:
            return positions.movedim(-1, 0)
        return positions.expand(self.form.num_axes, -1, -1) if self.form.num_axes > 1 else positions[None]


class UsesExactTables:
    """Goes ahead of a stock rotary class, whose attributes stay for the model code that reads them."""

    exact_tables: nn.ModuleDict

    def forward(self, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
        tables: Any = self.exact_tables[layer_type or EVERY_LAYER]
        if tables.form.axes_last and position_ids.shape[1:] != (tables.form.num_axes,):
            return super().forward(x, position_ids)  # type: ignore[misc]  # it takes any number of axes
        return tables.make(x, position_ids)
