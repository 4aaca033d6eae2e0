"""The commonest call, fixed frequencies and nothing else, in as few steps of Python as it can take."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from torch_rope._core.angles import InvFreq, PositionAngles
from torch_rope._core.compat import is_eager, may_call_operators
from torch_rope._core.inputs import MAX_OFFSET, Offset
from torch_rope.rotation.autograd import recall, remember, route
from torch_rope.rotation.backends import forced
from torch_rope.rotation.call import Geometry, Pair, Rotation
from torch_rope.rotation.compiled import call_operator, spell
from torch_rope.rotation.replay import Replay, find_replay

_new_tuple: Any = tuple.__new__  # half the cost of a NamedTuple's constructor


class Shortcut:
    """Rotates by one inv_freq, and expects each call to be like the one before."""

    def __init__(self, inv_freq: InvFreq, geometry: Geometry) -> None:
        self._inv_freq, self._geometry = inv_freq, geometry
        self._text = spell(geometry, inv_freq)
        self._latest: dict[Hashable, Replay] = {}

    def run(
        self, q: Tensor, k: Tensor | None, positions: Tensor | None, offset: Offset, seq_dim: int
    ) -> Pair | None:
        """None where the call has to go the long way."""
        if type(offset) is not int or not -MAX_OFFSET <= offset <= MAX_OFFSET:
            return None
        if not is_eager():
            return self._traced(q, k, positions, offset, seq_dim)
        angles = _new_tuple(PositionAngles, (self._inv_freq, positions, offset))
        tensors: tuple[Tensor, ...] = (q,) if k is None else (q, k)
        if positions is not None:
            tensors += (positions,)
        settings = (seq_dim, forced.backend, k is None, positions is None)
        replay = self._latest.get(settings)
        if replay is None or not replay.matches(*tensors):
            trained = getattr(positions, "requires_grad", False)
            if trained or not (replay := self._plan(q, k, angles, seq_dim)):
                return None
            self._latest[settings] = replay
        if replay.requires_grad and is_grad_enabled():
            return self._record(q, k, angles, replay)
        return replay.run(q, k, angles, None, None)

    def _plan(self, q: Tensor, k: Tensor | None, angles: PositionAngles, seq_dim: int) -> Replay | None:
        return find_replay(q, k, angles, Rotation(self._geometry, seq_dim, forced.backend, False), None, None)

    def _record(self, q: Tensor, k: Tensor | None, angles: PositionAngles, replay: Replay) -> Pair:
        results: Pair = _Replayed.apply(q, k, angles, replay)
        return results

    def _traced(
        self, q: Tensor, k: Tensor | None, positions: Tensor | None, offset: int, seq_dim: int
    ) -> Pair | None:
        if not may_call_operators() or (positions is not None and positions.requires_grad):
            return None
        given = () if positions is None else (positions,)
        return call_operator(q, k, given, offset, self._text, seq_dim, (), ())


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor | None, angles: PositionAngles, replay: Replay) -> Pair:
        remember(ctx, angles, replay.rotation)
        return replay.run(q, k, angles, None, None)

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor | None) -> tuple[Tensor | None, ...]:
        angles, inverse, _ = recall(ctx)
        return *route(grad_q, grad_k, angles, inverse, None), None, None
