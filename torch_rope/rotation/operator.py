"""The kernels as one registered operator, which is how a compiled graph calls them."""

import json
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from torch_rope._core.angles import Angles, CosSin, InvFreq, PositionAngles, compute_dtype
from torch_rope.rotation.call import Fused, Geometry, Norm, Rotation
from torch_rope.rotation.replay import run_into_new

library = torch.library.Library("torch_rope", "DEF")
# Each argument costs time on every call, so the tensors are one list and the settings one string.
library.define(
    "rotate(Tensor?[] tensors, SymInt offset, str settings) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)


def run_traced(
    q: Tensor, k: Tensor | None, angles: Angles, rotation: Rotation, fused: Fused | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Rotated q and k, and the norm weights' gradients of a fused backward pass."""
    tensors, offset, inv_freq = [q, k], 0, None
    if isinstance(angles, CosSin):
        tensors += angles
    else:
        tensors += angles.positions, None if q.is_cpu else angles.inv_freq.frequencies(q.device)
        offset, inv_freq = angles.offset, angles.inv_freq.text
    if fused is not None:
        tensors += fused.q.weight, fused.k.weight, *(fused.inputs or ())
    settings = json.dumps([rotation[:4], inv_freq, fused and (fused.q.eps, fused.k.eps)])
    results = torch.ops.torch_rope.rotate.default(tensors, offset, settings)
    return results[0], None if k is None else results[1], results[-1] if fused and fused.inputs else None


@lru_cache(maxsize=256)
def _parse(settings: str) -> tuple[Rotation, InvFreq | None, Any]:
    (geometry, *rest), inv_freq, eps = json.loads(settings)
    return Rotation(Geometry(*geometry), *rest), inv_freq and InvFreq.from_text(inv_freq), eps


class _GraphInvFreq(InvFreq):
    """Frequencies that the graph owns. Nothing is cached, since a CUDA graph owns the allocator too."""

    def __init__(self, frequencies: Tensor, factor: float) -> None:
        self.shape, self.factor, self.key = tuple(frequencies.shape), factor, None
        self.row_width, self._frequencies = 2 * self.shape[-1], frequencies.contiguous()

    def resident(self, device: torch.device) -> Tensor:
        return self._frequencies

    frequencies = resident


def _rotate(tensors: list[Any], offset: int, settings: str) -> list[Tensor]:
    q, k, first, second, *norms = tensors
    rotation, inv_freq, eps = _parse(settings)
    angles: Angles
    if inv_freq is None:
        angles = CosSin(first, second)
    else:
        angles = PositionAngles(
            inv_freq if second is None else _GraphInvFreq(second, inv_freq.factor), first, offset
        )
    fused = None
    if norms:
        fused = Fused(Norm(norms[0], eps[0]), Norm(norms[1], eps[1]), tuple(norms[2:]) or None)
    return [x for x in run_into_new(q, k, angles, rotation, fused) if x is not None]


def _fake_rotate(tensors: list[Any], offset: int, settings: str) -> list[Tensor]:
    q, k, _, _, *norms = tensors
    weight_grads = [q.new_empty(2, q.shape[-1], dtype=compute_dtype(q.dtype))] if norms[2:] else []
    return [torch.empty_like(x) for x in (q, k) if x is not None] + weight_grads


library.impl("rotate", _rotate, "CompositeExplicitAutograd")
library.impl("rotate", _fake_rotate, "Meta")
