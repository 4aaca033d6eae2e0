"""DTensor inputs: each rank rotates its own shard at its global positions, and nothing is communicated."""

from torch import Tensor
from torch.distributed.tensor import DTensor

from torch_rope._core.angles import Angles, CosSin, PositionAngles
from torch_rope._core.dtensor import spans, take
from torch_rope.rotation import reference
from torch_rope.rotation.autograd import route
from torch_rope.rotation.call import Norm, Norms, Pair, Rotation


def rotate_shards(
    q: Tensor, k: Tensor | None, angles: Angles, rotation: Rotation, norms: Norms | None
) -> Pair:
    q_norm, k_norm = norms or (None, None)
    return _rotate(q, angles, rotation, q_norm), None if k is None else _rotate(k, angles, rotation, k_norm)


def _rotate(x: Tensor, angles: Angles, rotation: Rotation, norm: Norm | None) -> Tensor:
    if not isinstance(x, DTensor):
        raise TypeError("q is a DTensor and k is not; distribute both")
    if any(place.is_partial() or place.is_shard(x.ndim - 1) for place in x.placements):
        raise ValueError(f"placements {x.placements} split a head; shard over the batch, heads or sequence")
    held = spans(x)
    seq_dim = rotation.seq_dim % x.ndim
    heads_dim = 2 if seq_dim == 1 else 1
    batch, heads, seq = held[0] if x.ndim == 4 else (0, 1), held[heads_dim], held[seq_dim]
    if isinstance(angles, CosSin):
        whole = reference.for_heads(angles.rows(x, x.shape[seq_dim]), x.shape[heads_dim])
        angles = CosSin(*(take(row, {0: batch, 1: heads, 2: seq}, x) for row in whole))
    elif angles.positions is None:
        angles = PositionAngles(angles.inv_freq, None, angles.offset + seq[0])
    else:
        wanted = {-1: seq, -2: batch} if angles.positions.ndim > 1 else {-1: seq}
        angles = PositionAngles(angles.inv_freq, take(angles.positions, wanted, x), angles.offset)
    if norm is not None:
        norm = Norm(take(norm.weight, {0: held[-1]}, x), norm.eps)
    local = route(x.to_local(), None, angles, rotation, norm and (norm, norm))[0]
    return DTensor.from_local(local, x.device_mesh, x.placements, shape=x.shape, stride=x.stride())
