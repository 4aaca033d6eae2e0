"""The ways a caller says where tokens are (positions, offsets, masks, document bounds), checked."""

from array import array
from collections.abc import Sequence
from itertools import chain, pairwise

import torch
from torch import Tensor

from torch_rope.checks import check_int, describe
from torch_rope.tracing import is_eager, is_readable

MAX_OFFSET = 2**62
_FEW_DOCUMENTS = 32  # so few that Python lists beat tensor operations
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
    binary = attention_mask.dtype is torch.int64 and is_readable(attention_mask)
    real = attention_mask if binary else attention_mask.bool().long()
    return real.cumsum(-1).sub_(real).mul_(real)


def document_bounds(cu_seqlens: Tensor | Sequence[int], total: int | None) -> tuple[Tensor, int]:
    """`cu_seqlens` as an int64 tensor, and its last value. Given that `total`, checking it takes no wait."""
    bounds = cu_seqlens if isinstance(cu_seqlens, Tensor) else torch.as_tensor(cu_seqlens)
    if bounds.ndim != 1 or bounds.shape[0] < 1 or bounds.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"cu_seqlens is {describe(bounds)}; expected (documents + 1,) of int32 or int64")
    if (total is None and is_eager()) or is_readable(bounds):
        if bounds.shape[0] <= 10 * _FEW_DOCUMENTS:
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


def document_ids(bounds: Tensor, total: int) -> Tensor:
    """The index of each token's document."""
    if is_eager():
        return torch.repeat_interleave(bounds.diff(), output_size=total)
    ends = bounds[1:]
    return _count_with_jumps(total, 0, ends, torch.ones_like(ends))


def document_positions(bounds: Tensor, total: int) -> Tensor:
    """The index of each token within its document."""
    if is_readable(bounds) and bounds.shape[0] <= _FEW_DOCUMENTS:
        return join_ranges([(0, stop - start) for start, stop in pairwise(bounds.tolist())], bounds.device)
    ends = bounds[1:]
    return _count_with_jumps(total, 1, ends, bounds[:-1] - ends)


def join_ranges(ranges: list[tuple[int, int]], device: torch.device) -> Tensor:
    """range(start, stop) for each, one after another."""
    if len(ranges) <= 1:
        return torch.arange(*ranges[0] if ranges else (0, 0), device=device)
    if len(ranges) <= _FEW_DOCUMENTS:
        distinct = {ends: torch.arange(*ends, device=device) for ends in set(ranges)}
        return torch.cat([distinct[ends] for ends in ranges])
    # Each range begins with a jump from the end of the one before.
    ends = torch.frombuffer(array("q", chain([0], *ranges)), dtype=torch.int64).to(device)
    jumps, sizes = ends.diff().view(-1, 2).unbind(1)
    stops = sizes.cumsum(0)
    return _count_with_jumps(int(stops[-1]), 1, stops - sizes, jumps)


def _count_with_jumps(total: int, step: int, places: Tensor, jumps: Tensor) -> Tensor:
    """`total` values that go up from 0 by `step`, and by a further jump at each of `places`, from 0 to `total`."""
    steps = places.new_full((total + 1,), step).index_add_(0, places, jumps)
    return steps.cumsum_(0).sub_(step)[:total]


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
