"""DTensor inputs: each rank rotates its own shard at its global positions, and nothing is communicated."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from torch_rope.angles import Angles, Phases, Rows
from torch_rope.kernels import reference
from torch_rope.kernels.autograd import Pair, route
from torch_rope.kernels.call import Norm, Norms, Rotation, check_call


def rotate_shards(
    q: Tensor, k: Tensor | None, angles: Angles, rotation: Rotation, norms: Norms | None
) -> Pair:
    check_call(q, k, angles, rotation, norms)
    q_norm, k_norm = norms or (None, None)
    return _rotate(q, angles, rotation, q_norm), None if k is None else _rotate(k, angles, rotation, k_norm)


def _rotate(x: Tensor, angles: Angles, rotation: Rotation, norm: Norm | None) -> Tensor:
    if not isinstance(x, DTensor):
        raise TypeError("q is a DTensor and k is not; distribute both")
    if any(place.is_partial() or place.is_shard(x.ndim - 1) for place in x.placements):
        raise ValueError(f"placements {x.placements} split a head; shard over the batch, heads or sequence")
    spans = _spans(x)
    seq_dim = rotation.seq_dim % x.ndim
    heads_dim = 2 if seq_dim == 1 else 1
    batch, heads, seq = spans[0] if x.ndim == 4 else (0, 1), spans[heads_dim], spans[seq_dim]
    if isinstance(angles, Rows):
        whole = reference.for_heads(angles.rows(x, x.shape[seq_dim]), x.shape[heads_dim])
        angles = Rows(*(_take(row, {0: batch, 1: heads, 2: seq}, x) for row in whole))
    elif angles.positions is None:
        angles = Phases(angles.spectrum, None, angles.offset + seq[0])
    else:
        wanted = {-1: seq, -2: batch} if angles.positions.ndim > 1 else {-1: seq}
        angles = Phases(angles.spectrum, _take(angles.positions, wanted, x), angles.offset)
    if norm is not None:
        norm = Norm(_take(norm.weight, {0: spans[-1]}, x), norm.eps)
    local = route(x.to_local(), None, angles, rotation, norm and (norm, norm))[0]
    return DTensor.from_local(local, x.device_mesh, x.placements, shape=x.shape, stride=x.stride())


def _spans(x: DTensor) -> list[tuple[int, int]]:
    """Where this rank's shard starts, and its size, in each dimension."""
    sizes, starts = compute_local_shape_and_global_offset(x.shape, x.device_mesh, x.placements)
    return list(zip(starts, sizes, strict=True))


def _take(value: Tensor, wanted: dict[int, tuple[int, int]], x: DTensor) -> Tensor:
    """The part of `value`, which describes the whole sequence, that goes with this rank's shard of `x`."""
    shape = value.shape
    if value.requires_grad and not isinstance(value, DTensor):
        value = DTensor.from_local(value, x.device_mesh, [Replicate()] * x.device_mesh.ndim)
    held = [(0, size) for size in shape]
    if isinstance(value, DTensor):
        held = _spans(value)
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
