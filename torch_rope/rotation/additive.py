"""The sinusoidal encoding on the CPU kernel: the same walk over tokens, adding each one's row.

torch would widen a half-precision input to float32 in memory, add, and narrow it again.
"""

from typing import Any

import torch
from torch import Tensor

from torch_rope._core.angles import PositionAngles
from torch_rope._core.compat import are_plain
from torch_rope.rotation.backends import numba_serves
from torch_rope.rotation.call import FLOAT_DTYPES, Pair, Rotation
from torch_rope.rotation.plan import launch_for
from torch_rope.rotation.replay import Replay, new_replay
from torch_rope.rotation.shortcut import Shortcut


class AddWaves(Shortcut):
    """Takes (batch, seq, dim) or (seq, dim) as q, an `additive` geometry and a inv_freq whose table has the rows."""

    def _plan(self, q: Tensor, k: Tensor | None, angles: PositionAngles, seq_dim: int) -> Replay | None:
        tensors = (q, *angles.tensors())
        if not (are_plain(tensors) and q.is_cpu and q.dtype in FLOAT_DTYPES and q.ndim in (2, 3)):
            return None
        if q.numel() == 0 or q.shape[-1] != self._geometry.head_dim or q.stride(-1) != 1:
            return None
        if angles.prepare(q) is not angles or not numba_serves(q):
            return None
        # The launch reads nothing but addresses, so later calls need no dimension of heads.
        out, rotation = torch.empty_like(q), Rotation(self._geometry, -2, "numba", False)
        as_heads = (None, None) if q.ndim == 2 else (slice(None), None)
        launch = launch_for(q[as_heads], None, out[as_heads], None, angles, rotation, None)
        return new_replay(tensors, rotation, out, out, launch) if out.stride(-1) == 1 else None

    def _record(self, q: Tensor, k: Tensor | None, angles: PositionAngles, replay: Replay) -> Pair:
        inv_freq, positions, start = angles
        # Without widening or gathering, torch's sum is as fast, and its backward pass needs no Python.
        if positions is None and q.itemsize >= 4:
            seq = q.shape[-2]
            if (table := inv_freq.table(start, seq, q.device, q.dtype)) is not None:
                return q + table[start : start + seq], None
        return _Add.apply(q, angles, replay), None

    def _traced(self, *call: Any) -> None:
        """The compiler fuses the sum with its neighbours."""


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, angles: PositionAngles, replay: Replay) -> Tensor:
        return replay.run(x, None, angles, None, None)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad, None, None
