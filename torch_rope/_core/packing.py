"""Packed rows: from `cu_seqlens` to each token's document and position."""

from array import array
from collections.abc import Sequence
from itertools import chain, pairwise

import torch
from torch import Tensor

from torch_rope._core.checks import describe
from torch_rope._core.compat import is_eager, is_readable

_FEW_DOCUMENTS = 32  # so few that Python lists beat tensor operations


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
    if total is None:
        total = int(bounds[-1].item())
        torch._check(total >= 0)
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
