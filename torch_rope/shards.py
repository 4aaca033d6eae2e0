"""Reading DTensors without communication. This module is imported only when one arrives."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from torch_rope.tracing import distributed_like

Span = tuple[int, int]  # start, size


def spans(x: DTensor) -> list[Span]:
    """Where this rank's shard lies in each dimension."""
    sizes, starts = compute_local_shape_and_global_offset(x.shape, x.device_mesh, x.placements)
    return list(zip(starts, sizes, strict=True))


def take(value: Tensor, wanted: dict[int, Span], x: DTensor) -> Tensor:
    """The part of `value`, which describes the whole sequence, that goes with this rank's shard of `x`."""
    shape = value.shape
    if value.requires_grad:
        value = distributed_like(value, x)
    held = [(0, size) for size in shape]
    if isinstance(value, DTensor):
        held = spans(value)
        # A replicated value gets a share of its gradient from each shard.
        shares: list[Any] = [
            Partial() if own.is_replicate() and not theirs.is_replicate() else own
            for own, theirs in zip(value.placements, x.placements, strict=True)
        ]
        value = value.to_local(grad_placements=shares)
    for dim, (start, size) in wanted.items():
        if shape[dim] == 1 and size > 0:  # shared by the whole dimension
            continue
        first = start - held[dim][0] if size > 0 else 0
        if first < 0 or first + size > held[dim][1]:
            raise ValueError(
                "positions, cos, sin and norm weights must be replicated or sharded like q and k"
            )
        value = value.narrow(dim, first, size)
    return value
