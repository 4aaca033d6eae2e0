"""The sinusoidal encoding on the CPU kernel: the same walk over tokens, adding (sin, cos) to each pair.

torch would widen a half-precision input to float32 in memory, add, and narrow it again.
"""

from typing import Any

import torch
from torch import Tensor

from torch_rope.angles import Phases
from torch_rope.kernels.autograd import needs_grad
from torch_rope.kernels.backends import choose, forced
from torch_rope.kernels.call import Geometry
from torch_rope.kernels.replay import rotate_directly
from torch_rope.tracing import are_plain, is_eager


def add_waves(x: Tensor, phases: Phases, geometry: Geometry) -> Tensor | None:
    """For (batch, seq, dim) input and an `additive` geometry. None where the kernel cannot serve."""
    tensors = (x, *phases.tensors())
    if not (is_eager() and x.is_cpu and x.ndim == 3 and are_plain(tensors)) or x.numel() == 0:
        return None
    if forced.backend not in (None, "numba") or choose(x, None) != "numba" or needs_grad(tensors[1:]):
        return None
    add = _AddWaves.apply if needs_grad(tensors) else _add
    out: Tensor = add(x.unsqueeze(1), phases, geometry)
    return out.squeeze(1)


def _add(x: Tensor, phases: Phases, geometry: Geometry) -> Tensor:
    results = rotate_directly(x, None, phases, geometry, -2, "numba", None, None)
    assert results is not None
    return results[0]


class _AddWaves(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, phases: Phases, geometry: Geometry) -> Tensor:
        return _add(x, phases, geometry)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad, None, None
