"""Attention on DTensors: each rank attends with its own rows and heads."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from torch_rope._core.compat import may_call_operators
from torch_rope._core.dtensor import spans, take
from torch_rope.attention.core import attend
from torch_rope.attention.operator import attend_opaquely
from torch_rope.attention.scorer import with_parameters
from torch_rope.attention.visibility import Visibility
from torch_rope.encodings import PositionEncoding


def attend_shards(
    q: Any, k: Any, v: Any, seen: Visibility, scale: float, scorer: PositionEncoding | None, dropout: float
) -> Tensor:
    """Shards of the batch or the heads need no communication; shards of the sequence are traded for heads."""
    mesh, placements = q.device_mesh, q.placements
    wanted, groups = [], k.shape[1]
    for dim, place in enumerate(placements):
        if not (place.is_shard(0) or place.is_replicate()):
            divides = groups % mesh.size(dim) == 0
            place, groups = (Shard(1), groups // mesh.size(dim)) if divides else (Replicate(), groups)
        wanted.append(place)
    q, k, v = (x.redistribute(mesh, wanted) for x in (q, k, v))
    rows, heads = spans(q)[:2]
    real, documents, positions = (None if fact is None else take(fact, {0: rows}, q) for fact in seen[2:])
    # Plain tensors, whose gradients are summed over the ranks.
    parameters = [] if scorer is None else [take(value, {}, q) for value in scorer.parameters()]
    local = Visibility(seen.causal, seen.window, real, documents, positions)
    qkv = q.to_local(), k.to_local(), v.to_local()
    if scorer is None:
        out = attend(*qkv, local, scale, None, dropout)
    elif may_call_operators() and scorer._operator_handle is not None:
        out = attend_opaquely(*qkv, local, scale, scorer, dropout, parameters, heads[0])
    else:
        out = attend(*qkv, local, scale, with_parameters(scorer, parameters, heads[0]), dropout)
    shape: Any = (*q.shape[:3], v.shape[3])
    strides = (shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1)
    return DTensor.from_local(out.contiguous(), mesh, wanted, shape=shape, stride=strides).redistribute(
        mesh, placements
    )
