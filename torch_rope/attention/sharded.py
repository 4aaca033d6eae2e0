"""Attention on DTensors: each rank attends with its own rows and heads."""

import copy
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from torch_rope.attention.core import attend
from torch_rope.attention.visibility import Visibility
from torch_rope.encodings import PositionEncoding
from torch_rope.shards import spans, take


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
    if scorer is not None:
        scorer = _local_copy(scorer, q)
        scorer.first_head = heads[0]
    local = Visibility(seen.causal, seen.window, real, documents, positions)
    out = attend(q.to_local(), k.to_local(), v.to_local(), local, scale, scorer, dropout).contiguous()
    shape = (*q.shape[:3], v.shape[3])
    strides = (shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1)
    return DTensor.from_local(out, mesh, wanted, shape=shape, stride=strides).redistribute(mesh, placements)  # type: ignore[arg-type]


def _local_copy(module: Any, q: DTensor) -> Any:
    """A view of `module` whose parameters are plain tensors that sum their gradients over the ranks."""
    local = copy.copy(module)
    local._parameters = {
        name: value if value is None else take(value, {}, q) for name, value in module._parameters.items()
    }
    local._modules = {name: _local_copy(child, q) for name, child in module._modules.items()}
    return local
