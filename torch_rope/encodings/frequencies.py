"""From a rotary encoding's settings, and a call's positions and length, to angles."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from torch_rope.angles import (
    Angles,
    Phases,
    Rows,
    Spectrum,
    compute_dtype,
    exact_cos_sin,
    float64_device,
    geometric_frequencies,
)
from torch_rope.checks import check_int, check_number, describe
from torch_rope.position_inputs import by_axis, check_position_values
from torch_rope.scaling import LengthDependent, Scaling
from torch_rope.tracing import is_eager, is_readable, untraced

MAX_AXES = 16
Length = float | Tensor  # a tensor holds one length per row, (batch,), or per token, (batch, seq)
_CPU = torch.device("cpu")


def check_frequencies(
    frequencies: Tensor | Sequence[Any] | None, axes: Tensor | Sequence[int] | None, theta: float, pairs: int
) -> tuple[list[Any], tuple[int, ...] | None]:
    """The unscaled frequencies and the axis of each pair, as plain numbers."""
    with untraced():
        if frequencies is None:
            values = geometric_frequencies(theta, pairs, pairs)
        else:
            values = torch.as_tensor(frequencies, dtype=torch.float64, device=_CPU)
        if not 1 <= values.ndim <= 3 or values.shape[-1] != pairs or values.numel() == 0:
            raise ValueError(
                f"frequencies has shape {tuple(values.shape)}; rotary_dim={2 * pairs} takes one per pair: "
                f"({pairs},), (heads, {pairs}) or (axes, heads, {pairs})"
            )
        if not values.isfinite().all():
            raise ValueError(f"frequencies must be finite, and with theta={theta} they are not")
        if axes is None:
            return values.tolist(), None
        listed = axes.tolist() if isinstance(axes, Tensor) else list(axes)
        if len(listed) != pairs or values.ndim == 3:
            raise ValueError(
                f"axes has {len(listed)} values; it names one axis for each of the {pairs} pairs (mrope_axes "
                "builds it from section sizes), and does not go with frequencies that mix axes"
            )
        return values.tolist(), tuple(check_int("an axis", axis, 0, MAX_AXES - 1) for axis in listed)


class Frequencies:
    """Works out angles from plain settings. `learned`, where a method takes it, replaces the unscaled values."""

    def __init__(
        self, unscaled: list[Any], theta: float, scaling: Scaling | None, axes: tuple[int, ...] | None
    ) -> None:
        self._theta, self._scaling = theta, scaling
        self.factor = check_number("attention_factor", scaling.table_factor()) if scaling else 1.0
        with untraced():
            values = torch.tensor(unscaled, dtype=torch.float64, device=_CPU)
            self._unscaled, self._per_head, self._mixed = Spectrum(values), values.ndim > 1, values.ndim == 3
            self.num_axes = len(values) if self._mixed else max(axes or (0,)) + 1
            self._axis_of_pair = None
            if axes is not None:
                chosen = torch.tensor(axes, device=_CPU) == torch.arange(self.num_axes, device=_CPU)[:, None]
                self._axis_of_pair = Spectrum(chosen.double())
            scaled = self.scaled(_CPU, None, None)
            if (
                scaled.shape != values.shape
                or scaled.dtype is not torch.float64
                or not scaled.isfinite().all()
            ):
                raise ValueError(
                    f"{scaling!r} gave {describe(scaled)}; expected finite float64 values, one per pair"
                )
            self.spectrum = None if self._per_head else Spectrum(self._by_axis(scaled), self.factor)
            self._unit = None if self._per_head else Spectrum(self._by_axis(scaled), tabled=False)

    def unscaled(self) -> Tensor:
        return self._unscaled.frequencies(_CPU)

    def scaled(self, device: torch.device, length: Length | None, learned: Tensor | None) -> Tensor:
        """float64 frequencies. A tensor `length` broadcasts against them."""
        if learned is None:
            values = self._unscaled.frequencies(device)
        elif learned.itemsize < 4:
            raise TypeError(
                f"the learned frequencies are {learned.dtype}, too coarse for angles; "
                "keep this module out of the mixed-precision policy"
            )
        else:
            values = learned.to(float64_device(device)).double()
        if self._scaling is None:
            return values
        if length is None or not isinstance(self._scaling, LengthDependent):
            return self._scaling.scale(values.clone(), self._theta)
        length = (
            length.to(values.device).double() if isinstance(length, Tensor) else values.new_ones(1) * length
        )
        return self._scaling.scale_at(values.clone(), self._theta, length)

    def spectrum_at(self, length: Length, device: torch.device) -> Spectrum | None:
        """The fixed frequencies for `length`, if one set serves the call and can be found without waiting."""
        rule = self._scaling
        if self._per_head or not isinstance(rule, LengthDependent):
            return self.spectrum
        if not is_eager() or (isinstance(length, Tensor) and not (is_readable(length) and length.numel())):
            return None
        ends = (
            [end.item() for end in length.aminmax()]
            if isinstance(length, Tensor) and length.ndim
            else [float(length)]
        )
        regime = rule.representative(ends[0])
        if regime != rule.representative(ends[-1]):
            return None
        if regime == rule.representative(rule.original_length):
            return self.spectrum
        # A CUDA graph could outlive a spectrum that the cache drops.
        return _spectrum_past_threshold(self, regime) if device.type == "cpu" else None

    def angles(
        self,
        positions: Tensor,
        length: Length | None,
        learned: Tensor | None,
        dtype: torch.dtype,
        unit: bool = False,
    ) -> Angles:
        """For checked positions. `unit` leaves the attention factor out."""
        spectrum = self._unit if unit else self.spectrum
        if isinstance(self._scaling, LengthDependent):
            length = longest(positions) if length is None else _checked(length, positions)
            found = self.spectrum_at(length, positions.device)
            spectrum = spectrum if found is self.spectrum else None if unit else found
        if spectrum is None or learned is not None or positions.requires_grad:
            return self.rows(by_axis(positions), length, learned, compute_dtype(dtype), unit)
        return Phases(spectrum, positions, 0)

    def rows(
        self,
        positions: Tensor,
        length: Length | None,
        learned: Tensor | None,
        dtype: torch.dtype,
        unit: bool = False,
    ) -> Rows:
        """cos and sin as (batch, seq, pairs), or (batch, heads, seq, pairs), for (axes, batch, seq) positions."""
        factor = 1.0 if unit else self.factor
        if self.spectrum is not None and learned is None and not isinstance(self._scaling, LengthDependent):
            return exact_cos_sin(
                positions[..., None], self.spectrum.frequencies(positions.device), factor, dtype
            )
        if isinstance(length, Tensor):
            length = _checked(length, positions)
            length = length.reshape(*length.shape, *[1] * (5 - length.ndim))
        values = self.scaled(positions.device, length, learned)
        values = values[(None,) * (5 - values.ndim)]  # (batch, seq, axes, heads, pairs)
        if self._axis_of_pair is not None:
            values = values * self._axis_of_pair.frequencies(positions.device)[:, None]
        cos, sin = exact_cos_sin(positions[:, :, None, :, None], values.permute(2, 0, 3, 1, 4), factor, dtype)
        return Rows(cos, sin) if self._per_head else Rows(cos[:, 0], sin[:, 0])

    def check_stored(self, key: str, stored: Tensor, errors: list[str]) -> None:
        """Frequencies that another library saved load if they agree, before or after scaling."""
        if stored.is_meta:
            return
        kind = torch.finfo(stored.dtype)
        # Checkpoints are often cast to a half type and back, and fp32 powers are a few steps off.
        halved = any(
            torch.equal(stored, stored.to(half).to(stored.dtype)) for half in (torch.bfloat16, torch.float16)
        )
        relative, absolute = (2.0**-7, 2.0**-24) if halved or kind.bits < 32 else (1e-5, 0.0)
        for values in (self.scaled(_CPU, None, None), self.unscaled()):
            if stored.shape == values.shape and torch.allclose(
                stored.cpu().double(), values, relative, absolute
            ):
                return
        errors.append(
            f"{key} in the checkpoint does not agree with this encoding's frequencies (theta={self._theta:g}, "
            f"{self._unscaled.shape[-1]} pairs, scaling={self._scaling}); build the encoding with the "
            "checkpoint's settings or with frequencies=, or delete the key to change them on purpose"
        )

    def _by_axis(self, values: Tensor) -> Tensor:
        return values[None] if self._axis_of_pair is None else values * self._axis_of_pair.frequencies(_CPU)


@lru_cache(maxsize=256)
def _spectrum_past_threshold(source: Frequencies, length: float) -> Spectrum:
    return Spectrum(source._by_axis(source.scaled(_CPU, length, None)), source.factor, tabled=False)


def longest(positions: Tensor) -> Tensor:
    """Each row's largest position + 1."""
    positions = by_axis(positions.detach())
    return positions.amax((0, 2)) + 1 if positions.shape[-1] else positions.new_ones(positions.shape[1])


def _checked(length: Length, positions: Tensor) -> Length:
    if not isinstance(length, Tensor):
        return check_number("length", length) if is_eager() else length
    check_position_values("length", length)
    if length.ndim > 2 or (length.ndim == 2 and length.shape[1] not in (1, positions.shape[-1])):
        raise ValueError(
            f"length has shape {tuple(length.shape)}; expected a number, (batch,) or (batch, seq)"
        )
    return length
