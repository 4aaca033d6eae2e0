"""Exact angles, and the two forms in which a kernel receives them: `PositionAngles` and `CosSin`."""

import math
from array import array
from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_rope._core import tables
from torch_rope._core.compat import is_eager, is_exporting, is_readable, untraced
from torch_rope._core.inputs import check_positions, widen

_CPU = torch.device("cpu")
_VALUES_WORTH_A_SEARCH = 4096


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def float64_device(device: torch.device) -> torch.device:
    """Where float64 values meant for `device` can live."""
    return _CPU if device.type == "mps" else device


def geometric_frequencies(theta: float, pairs: int, span: float) -> Tensor:
    """theta ** (-i / span) for pair i, in float64."""
    return torch.tensor([theta ** (-i / span) for i in range(pairs)], dtype=torch.float64, device=_CPU)


def exact_cos_sin(
    positions: Tensor, frequencies: Tensor, factor: float, dtype: torch.dtype, by_axis: bool
) -> "CosSin":
    """cos and sin of position times float64 frequency, rounded once to `dtype`.

    They broadcast against each other. With `by_axis`, their first dimension is the axes, which are summed.
    """
    if frequencies.device != positions.device:
        if not by_axis:
            rank = 1 + max(positions.ndim, frequencies.ndim)
            positions, frequencies = (x[(None,) * (rank - x.ndim)] for x in (positions, frequencies))
        return _cos_sin_in_fixed_point(positions, frequencies, factor, dtype)
    angles = (positions * frequencies).sum(0) if by_axis else positions * frequencies
    eager = is_eager()
    # ONNX Runtime has long had a float64 sine, and only lately a cosine.
    cos = 1 - 2 * (angles / 2).sin().square() if not eager and is_exporting() else angles.cos()
    sin = angles.sin()
    if factor != 1:
        cos, sin = cos * factor, sin * factor
    if eager:
        return CosSin(cos.to(dtype=dtype), sin.to(dtype=dtype))  # the keyword is parsed sooner
    # A stack is written to memory; otherwise the compiler repeats the trigonometry for every head.
    return CosSin(*torch.stack((cos.to(dtype), sin.to(dtype))).unbind())


def _cos_sin_in_fixed_point(
    positions: Tensor, frequencies: Tensor, factor: float, dtype: torch.dtype
) -> "CosSin":
    """For a device without float64: 2**64 is one turn, so int64 overflow drops the whole turns exactly."""
    turns = frequencies / math.tau
    steps = ((turns.detach() - turns.detach().round()) * 2.0**63).long().to(positions.device) * 2
    whole = positions.round() if positions.is_floating_point() else positions
    phase = (whole.long().detach() * steps).sum(0)
    # 12 bits times a 3-bit constant is exact in float32. The remainder is small, and so is its rounding error.
    coarse, fine = (phase >> 52).float(), (phase & (2**52 - 1)).float() * (math.tau / 2**64)
    rates = frequencies.float().to(positions.device)
    fine = fine + coarse * ((math.tau - 6) / 2**12) + ((positions - whole.detach()) * rates).sum(0)
    fine = fine + (whole.detach() * (rates - rates.detach())).sum(0)  # zero, but carries the gradient
    coarse = coarse * (6 / 2**12)
    cos = coarse.cos() * fine.cos() - coarse.sin() * fine.sin()
    sin = coarse.sin() * fine.cos() + coarse.cos() * fine.sin()
    return CosSin((cos * factor).to(dtype), (sin * factor).to(dtype))


class InvFreq:
    """Fixed frequencies, (axes, pairs), held as plain numbers so that no cast or mode can touch them."""

    def __init__(self, frequencies: Tensor, factor: float = 1.0, *, tabled: bool = True) -> None:
        self.shape = tuple(frequencies.shape)
        self.factor, self.row_width = factor, 2 * self.shape[-1]
        self._values = array("d", frequencies.flatten().tolist())
        self.cpu_address = self._values.buffer_info()[0]
        # Text is one constant to torch.compile, where each float would be an input with its own guard.
        self.text = ";".join(
            (" ".join(map(str, self.shape)), float(factor).hex(), " ".join(map(float.hex, self._values)))
        )
        self.key: Hashable = self.text if tabled else None
        self._on_device: dict[torch.device, Tensor] = {}

    @staticmethod
    @lru_cache(maxsize=256)
    def from_text(text: str) -> "InvFreq":
        shape, factor, _ = text.split(";")
        with untraced():
            return InvFreq(
                _values_in(text, _CPU).view([int(size) for size in shape.split()]), float.fromhex(factor)
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _on_device={}, cpu_address=state["_values"].buffer_info()[0])

    def frequencies(self, device: torch.device) -> Tensor:
        return self.resident(device) if is_eager() else self._new_tensor(device)

    def resident(self, device: torch.device) -> Tensor:
        """The copy that stays on `device`. Call this in eager mode only."""
        found = self._on_device.get(device)
        if found is None:
            with torch.inference_mode(False):
                found = self._on_device.setdefault(device, self._new_tensor(device))
        return found

    def _new_tensor(self, device: torch.device) -> Tensor:
        return _values_in(self.text, float64_device(device)).view(self.shape)

    def cos_sin(self, positions: Tensor, dtype: torch.dtype) -> "CosSin":
        """Rows for positions of shape (axes or 1, ...)."""
        frequencies = self.frequencies(positions.device)[(slice(None), *[None] * (positions.ndim - 1))]
        return exact_cos_sin(positions.unsqueeze(-1), frequencies, self.factor, dtype, True)

    def cos_sin_at(self, positions: Tensor, dtype: torch.dtype) -> "CosSin":
        """Rows for positions that are the same on every axis."""
        if self.shape[0] > 1 or positions.ndim == 0:
            return self.cos_sin(positions[None], dtype)
        return exact_cos_sin(
            positions.unsqueeze(-1), self.frequencies(positions.device), self.factor, dtype, False
        )

    def look_up(self, positions: Tensor, dtype: torch.dtype) -> "CosSin":
        """The same, from the table where that is faster."""
        table = self.table_for(positions, dtype)
        if table is None:
            return self.cos_sin_at(positions, dtype)
        return CosSin(*[torch.embedding(half, positions) for half in table.chunk(2, -1)])

    def table_rows(self, positions: Tensor, dtype: torch.dtype) -> Tensor:
        """What the table holds for these positions: cosines, then sines."""
        return torch.cat(self.cos_sin_at(positions, dtype), -1)

    def table(self, start: int, count: int, device: torch.device, dtype: torch.dtype) -> Tensor | None:
        """Cached rows from position 0, if these positions are worth a table."""
        if self.key is None:
            return None
        return tables.lookup(self.key, self.table_rows, self.row_width, start, count, device, dtype)

    def table_for(self, positions: Tensor, dtype: torch.dtype) -> Tensor | None:
        """A table that `positions` index, if there are so many that finding it is sooner done than computing."""
        if not is_readable(positions) or positions.is_floating_point():
            return None
        if positions.numel() * self.row_width < _VALUES_WORTH_A_SEARCH:
            return None
        low, high = (int(end) for end in positions.aminmax())
        count = min(positions.numel(), high + 1)
        return None if low < 0 else self.table(high + 1 - count, count, positions.device, dtype)


def _values_in(text: str, device: torch.device) -> Tensor:
    values = [float.fromhex(word) for word in text.split(";")[-1].split()]
    return torch.tensor(values, dtype=torch.float64, device=device)


class CosSin(NamedTuple):
    """Angles as ready values: (seq, pairs), (batch, seq, pairs) or (batch, heads, seq, pairs).

    A batch of 1 is shared. With fewer heads than the input, each serves a group of neighbouring heads.
    """

    cos: Tensor
    sin: Tensor

    def tensors(self) -> tuple[Tensor, ...]:
        return self.cos, self.sin

    def kind(self) -> tuple[Any, ...]:
        """What a kernel's plan depends on, apart from the tensors."""
        return ()

    def signature(self) -> tuple[Any, ...]:
        cos, sin = self
        return cos.shape, cos.stride(), cos.dtype, cos.device, sin.shape, sin.stride(), sin.dtype, sin.device

    def check(self, batch: int, heads: list[int], seq: int, pairs: int) -> None:
        cos, sin = self
        if not (cos.is_floating_point() and sin.is_floating_point()):
            raise TypeError(f"cos and sin must be floating-point tensors, not {cos.dtype} and {sin.dtype}")
        if cos.shape != sin.shape:
            raise ValueError(f"cos has shape {tuple(cos.shape)} and sin {tuple(sin.shape)}; they must match")
        if (
            not 2 <= cos.ndim <= 4
            or cos.shape[-2] != seq
            or (cos.ndim > 2 and cos.shape[0] not in (1, batch))
        ):
            raise ValueError(
                f"cos has shape {tuple(cos.shape)}; expected one row per token: "
                f"(seq, pairs) = ({seq}, {pairs}) or (batch, seq, pairs) = ({batch}, {seq}, {pairs})"
            )
        if cos.shape[-1] != pairs:
            raise ValueError(
                f"cos has shape {tuple(cos.shape)}, but rotary_dim={2 * pairs} takes one value per pair, {pairs}. "
                "If each value is there twice, as in transformers, pass cos[..., : cos.shape[-1] // 2] "
                "(cos[..., ::2] where neighbours repeat) and the same for sin. "
                "To rotate part of the head, pass rotary_dim"
            )
        if cos.ndim == 4 and any(cos.shape[1] == 0 or count % cos.shape[1] for count in heads):
            raise ValueError(
                f"the angles are given for {cos.shape[1]} heads, which must divide the input's heads, {heads}"
            )

    def prepare(self, x: Tensor) -> "CosSin":
        """In the form that kernels read; `self` if it already is."""
        dtype = compute_dtype(x.dtype)
        cos, sin = self.cos.to(x.device, dtype), self.sin.to(x.device, dtype)
        if cos.stride() != sin.stride() or cos.stride(-1) != 1:
            return CosSin(*torch.cat((cos.flatten(), sin.flatten())).view(2, *cos.shape).unbind())
        return self if cos is self.cos and sin is self.sin else CosSin(cos, sin)

    def rows(self, x: Tensor, seq: int) -> "CosSin":
        """With four dimensions, on the device of `x` and in the dtype that it is computed in."""
        device, dtype = x.device, compute_dtype(x.dtype)
        return CosSin(
            *[
                with_heads(row if row.dtype is dtype and row.device == device else row.to(device, dtype))
                for row in self
            ]
        )


def with_heads(row: Tensor) -> Tensor:
    """cos or sin as (batch or 1, heads or 1, seq, pairs)."""
    return row if row.ndim == 4 else row[:, None] if row.ndim == 3 else row[None, None]


class PositionAngles(NamedTuple):
    """Angles still to be worked out, as (position + offset) * frequency. No positions means 0, 1, 2..."""

    inv_freq: InvFreq
    positions: Tensor | None
    offset: int

    def tensors(self) -> tuple[Tensor, ...]:
        return () if self.positions is None else (self.positions,)

    def kind(self) -> tuple[Any, ...]:
        """What a kernel's plan depends on, apart from the tensors."""
        return self.inv_freq.shape, self.inv_freq.factor

    def signature(self) -> tuple[Any, ...]:
        positions = self.positions
        if positions is None:
            return self.kind()
        return *self.kind(), positions.shape, positions.stride(), positions.dtype, positions.device

    def check(self, batch: int, heads: list[int], seq: int, pairs: int) -> None:
        if self.positions is not None:
            check_positions(self.positions, batch, seq, self.inv_freq.shape[0])

    def prepare(self, x: Tensor) -> "PositionAngles":
        """In the form that kernels read; `self` if it already is."""
        if self.positions is None:
            return self
        positions = self.positions.to(x.device)
        positions = positions if positions.itemsize >= 4 and positions.is_signed() else widen(positions)
        return self if positions is self.positions else PositionAngles(self.inv_freq, positions, self.offset)

    def rows(self, x: Tensor, seq: int) -> CosSin:
        """Broadcastable to (batch, heads, seq, pairs), in the dtype that `x` is computed in."""
        inv_freq, positions, offset = self
        dtype = compute_dtype(x.dtype)
        if positions is None:
            if is_eager() and (table := inv_freq.table(offset, seq, x.device, dtype)) is not None:
                return CosSin(*table[offset : offset + seq].chunk(2, -1))
            return inv_freq.cos_sin_at(torch.arange(offset, offset + seq, device=x.device), dtype)
        positions = widen(positions if positions.device == x.device else positions.to(x.device))
        positions = positions if is_eager() and offset == 0 else positions + offset
        if positions.ndim == 3:
            return inv_freq.cos_sin(positions.unsqueeze(2), dtype)
        return inv_freq.look_up(positions if positions.ndim == 1 else positions.unsqueeze(1), dtype)


Angles = PositionAngles | CosSin
