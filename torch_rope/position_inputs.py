"""The ways a caller says where tokens are (positions, offsets, masks, document bounds), checked."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_rope.checks import check_int, describe
from torch_rope.tracing import is_eager, is_readable

MAX_OFFSET = 2**62
FEW_DOCUMENTS = 32  # so few that Python lists beat tensor operations
Offset = int | Tensor | list[int] | tuple[int, ...]


def check_mask(attention_mask: Tensor) -> None:
    """Its values are checked unless that would mean a wait."""
    if not isinstance(attention_mask, Tensor) or attention_mask.ndim not in (1, 2):
        raise ValueError(
            f"attention_mask is {describe(attention_mask)}; expected (batch, seq), 1 for a real token"
        )
    dtype = attention_mask.dtype
    if dtype is torch.bool or not is_readable(attention_mask):
        return
    if dtype.is_floating_point or attention_mask.numel() == 0:
        binary = attention_mask.bool().to(dtype=dtype).equal(attention_mask)
    else:
        low, high = attention_mask.aminmax()
        binary = low.item() >= 0 and high.item() <= 1
    if not binary:
        raise ValueError(
            "attention_mask holds values other than 0 and 1; pass 1 for a real token and 0 for padding, "
            "not an additive mask, and mark packed documents with cu_seqlens"
        )


def document_bounds(cu_seqlens: Tensor | Sequence[int], total: int | None) -> tuple[Tensor, int]:
    """`cu_seqlens` as an int64 tensor, and its last value. Given that `total`, checking it takes no wait."""
    bounds = cu_seqlens if isinstance(cu_seqlens, Tensor) else torch.as_tensor(cu_seqlens)
    if bounds.ndim != 1 or bounds.shape[0] < 1 or bounds.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"cu_seqlens is {describe(bounds)}; expected (documents + 1,) of int32 or int64")
    if (total is None and is_eager()) or is_readable(bounds):
        if bounds.shape[0] <= FEW_DOCUMENTS:
            listed = bounds.tolist()
            rises = listed == sorted(listed)
        else:
            listed, rises = bounds[:: bounds.shape[0] - 1].tolist(), bounds.diff().min().item() >= 0
        if listed[0] != 0 or not rises:
            raise ValueError(
                f"cu_seqlens={bounds} must be 0, then the running total of the documents' lengths"
            )
        if total is not None and listed[-1] != total:
            raise ValueError(f"cu_seqlens ends at {listed[-1]}; it must end at the number of tokens, {total}")
        return bounds.long(), listed[-1]
    total = int(bounds[-1].item()) if total is None else total
    valid = (bounds[0] == 0) & (bounds[-1] == total) & (bounds.diff() >= 0).all()
    torch._assert_async(valid, "cu_seqlens must rise from 0 to the number of tokens")
    return bounds.long(), total


def count_with_jumps(total: int, step: int, places: Tensor, jumps: Tensor) -> Tensor:
    """`total` values that go up from 0 by `step`, and by a further jump at each of `places`, from 0 to `total`."""
    steps = places.new_full((total + 1,), step)
    steps[0] = 0
    return steps.index_add_(0, places, jumps)[:total].cumsum(0)


def document_ids(bounds: Tensor, total: int) -> Tensor:
    """The index of each token's document."""
    ends = bounds[1:]
    return count_with_jumps(total, 0, ends, torch.ones_like(ends))


def document_positions(bounds: Tensor, total: int) -> Tensor:
    """The index of each token within its document."""
    ends = bounds[1:]
    return count_with_jumps(total, 1, ends, bounds[:-1] - ends)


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
        positions = torch.arange(seq, device=device)
    else:
        check_positions(positions, batch, seq, num_axes)
        positions = widen(positions.to(device))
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
