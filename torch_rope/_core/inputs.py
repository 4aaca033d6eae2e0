"""The ways a caller says where tokens are (positions, offsets, masks), checked."""

import torch
from torch import Tensor

from torch_rope._core.checks import check_int, describe
from torch_rope._core.compat import is_eager, is_readable

MAX_OFFSET = 2**62
Offset = int | Tensor | list[int] | tuple[int, ...]


def check_mask(attention_mask: Tensor) -> bool:
    """Whether it may hide a token. Its values are read unless that would mean a wait."""
    if not isinstance(attention_mask, Tensor) or attention_mask.ndim not in (1, 2):
        raise ValueError(
            f"attention_mask is {describe(attention_mask)}; expected (batch, seq), 1 for a real token"
        )
    if not is_readable(attention_mask) or attention_mask.numel() == 0:
        return True
    low, high = attention_mask.aminmax()
    least = low.item()
    if not (least >= 0 and high.item() <= 1) or (
        attention_mask.is_floating_point() and attention_mask.frac().any()
    ):
        raise ValueError(
            "attention_mask holds values other than 0 and 1; pass 1 for a real token and 0 for padding, "
            "not an additive mask, and mark packed documents with cu_seqlens"
        )
    return not least


def count_real(attention_mask: Tensor) -> Tensor:
    """For a checked mask, the number of real tokens before each real token, and 0 at padding."""
    binary = attention_mask.dtype is torch.int64 and attention_mask.is_cpu and is_eager()
    real = attention_mask if binary else attention_mask.bool().long()
    return real.cumsum(-1).sub_(real).mul_(real)


def check_positions(positions: Tensor, batch: int, seq: int, num_axes: int = 1) -> None:
    check_position_values("positions", positions)
    shape = positions.shape
    if (
        not 1 <= len(shape) <= 3
        or shape[-1] != seq
        or (len(shape) > 1 and shape[-2] not in (1, batch))
        or (len(shape) == 3 and shape[0] != num_axes)
    ):
        several = f" or (axes, batch or 1, seq) = ({num_axes}, {batch}, {seq})" if num_axes > 1 else ""
        raise ValueError(
            f"positions has shape {tuple(shape)}; expected (seq,) = ({seq},) or (batch, seq) = ({batch}, {seq})"
            + several
        )


def check_position_values(name: str, values: object) -> None:
    if not isinstance(values, Tensor) or values.dtype is torch.bool or values.is_complex():
        raise TypeError(
            f"{name} is {describe(values)}; expected a tensor of integers or real numbers. "
            "A start goes in offset=, and a padding mask through positions_from_mask"
        )


def resolve_positions(
    positions: Tensor | None, offset: Offset, batch: int, seq: int, device: torch.device, num_axes: int = 1
) -> Tensor:
    """The checked positions of a call, with the offset added, as int64 or float64 on `device`."""
    if positions is None:
        if type(offset) is int and is_eager() and 0 <= offset <= MAX_OFFSET:
            return torch.arange(offset, offset + seq, device=device)
        positions = torch.arange(seq, device=device)
    else:
        check_positions(positions, batch, seq, num_axes)
        positions = widen(positions if positions.device == device else positions.to(device))
    if isinstance(offset, (list, tuple)):
        offset = torch.tensor(offset, device=device)
    if not isinstance(offset, Tensor):
        if is_eager():  # a traced offset is symbolic
            offset = check_int("offset", offset, -MAX_OFFSET, MAX_OFFSET)
        return positions + offset
    check_position_values("offset", offset)
    if offset.shape not in ((), (1,), (batch,), (batch, 1)):
        raise ValueError(
            f"offset has shape {tuple(offset.shape)}; expected an int or one value per row, ({batch},)"
        )
    return positions + widen(offset.to(device)).reshape(-1, 1)


def widen(positions: Tensor) -> Tensor:
    """As int64 or float64, so that adding an offset loses nothing."""
    if positions.dtype is torch.int64:
        return positions
    if not positions.is_floating_point():
        return positions.long()
    return positions.float() if positions.is_mps else positions.double()


def by_axis(positions: Tensor) -> Tensor:
    """As (axes or 1, batch or 1, seq)."""
    return positions[(None,) * (3 - positions.ndim)]
