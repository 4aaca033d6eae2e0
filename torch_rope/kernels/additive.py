"""The sinusoidal encoding on the CPU kernel: the same walk over tokens, adding each one's row.

torch would widen a half-precision input to float32 in memory, add, and narrow it again.
"""

from typing import Any

import torch
from torch import Tensor

from torch_rope.angles import Phases
from torch_rope.kernels.backends import numba_serves
from torch_rope.kernels.call import FLOAT_DTYPES, Pair, Rotation
from torch_rope.kernels.launch import launch_for
from torch_rope.kernels.replay import Replay, new_replay
from torch_rope.kernels.shortcut import Shortcut
from torch_rope.tracing import are_plain


class AddWaves(Shortcut):
    """Takes (batch, seq, dim) or (seq, dim) as q, an `additive` geometry and a spectrum whose table has the rows."""

    def _plan(self, q: Tensor, k: Tensor | None, phases: Phases, seq_dim: int) -> Replay | None:
        tensors = (q, *phases.tensors())
        if not (are_plain(tensors) and q.is_cpu and q.dtype in FLOAT_DTYPES and q.ndim in (2, 3)):
            return None
        if q.numel() == 0 or q.shape[-1] != self._geometry.head_dim or q.stride(-1) != 1:
            return None
        if phases.prepare(q) is not phases or not numba_serves(q):
            return None
        # The launch reads nothing but addresses, so later calls need no dimension of heads.
        out, rotation = torch.empty_like(q), Rotation(self._geometry, -2, "numba", False)
        as_heads = (None, None) if q.ndim == 2 else (slice(None), None)
        launch = launch_for(q[as_heads], None, out[as_heads], None, phases, rotation, None)
        return new_replay(tensors, rotation, out, out, launch) if out.stride(-1) == 1 else None

    def _record(self, q: Tensor, k: Tensor | None, phases: Phases, replay: Replay) -> Pair:
        spectrum, positions, start = phases
        # Without widening or gathering, torch's sum is as fast, and its backward pass needs no Python.
        if positions is None and q.itemsize >= 4:
            seq = q.shape[-2]
            if (table := spectrum.table(start, seq, q.device, q.dtype)) is not None:
                return q + table[start : start + seq], None
        return _Add.apply(q, phases, replay), None

    def _traced(self, *call: Any) -> None:
        """The compiler fuses the sum with its neighbours."""


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, phases: Phases, replay: Replay) -> Tensor:
        return replay.run(x, None, phases, None, None)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad, None, None
