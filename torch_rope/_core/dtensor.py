"""Reading DTensors without communication. This module is imported only when one arrives."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from torch_rope._core.compat import distributed_like

Span = tuple[int, int]  # start, size


def spans(x: DTensor) -> list[Span]:
    """Where this rank's shard lies in each dimension."""
    held, mesh = [(0, size) for size in x.shape], x.device_mesh
    for axis, place in enumerate(x.placements):
        if isinstance(place, Shard) and not isinstance(place, _StridedShard):
            start, size = held[place.dim]
            share = (size + mesh.size(axis) - 1) // mesh.size(axis)  # as torch.chunk cuts it
            first = min(share * mesh.get_local_rank(axis), size)
            held[place.dim] = start + first, min(share, size - first)
        elif not (place.is_replicate() or place.is_partial()):
            raise ValueError(
                f"placements {x.placements} must be plain shards or replicas; redistribute first"
            )
    return held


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
