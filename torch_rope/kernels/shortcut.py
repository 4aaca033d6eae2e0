"""The commonest call, fixed frequencies and nothing else, in as few steps of Python as it can take."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from torch_rope.angles import Phases, Spectrum
from torch_rope.kernels.autograd import recall, remember, route
from torch_rope.kernels.backends import forced
from torch_rope.kernels.call import Geometry, Pair, Rotation
from torch_rope.kernels.compiled import call_operator, spell
from torch_rope.kernels.replay import Replay, find_replay
from torch_rope.position_inputs import MAX_OFFSET, Offset
from torch_rope.tracing import is_eager, may_call_operators

_new_tuple: Any = tuple.__new__  # half the cost of a NamedTuple's constructor


class Shortcut:
    """Rotates by one spectrum, and expects each call to be like the one before."""

    def __init__(self, spectrum: Spectrum, geometry: Geometry) -> None:
        self._spectrum, self._geometry = spectrum, geometry
        self._text = spell(geometry, spectrum)
        self._latest: dict[Hashable, Replay] = {}

    def run(
        self, q: Tensor, k: Tensor | None, positions: Tensor | None, offset: Offset, seq_dim: int
    ) -> Pair | None:
        """None where the call has to go the long way."""
        if type(offset) is not int or not -MAX_OFFSET <= offset <= MAX_OFFSET:
            return None
        if not is_eager():
            return self._traced(q, k, positions, offset, seq_dim)
        phases = _new_tuple(Phases, (self._spectrum, positions, offset))
        tensors: tuple[Tensor, ...] = (q,) if k is None else (q, k)
        if positions is not None:
            tensors += (positions,)
        settings = (seq_dim, forced.backend, k is None, positions is None)
        replay = self._latest.get(settings)
        if replay is None or not replay.matches(*tensors):
            trained = getattr(positions, "requires_grad", False)
            if trained or not (replay := self._plan(q, k, phases, seq_dim)):
                return None
            self._latest[settings] = replay
        if replay.requires_grad and is_grad_enabled():
            return self._record(q, k, phases, replay)
        return replay.run(q, k, phases, None, None)

    def _plan(self, q: Tensor, k: Tensor | None, phases: Phases, seq_dim: int) -> Replay | None:
        return find_replay(q, k, phases, Rotation(self._geometry, seq_dim, forced.backend, False), None, None)

    def _record(self, q: Tensor, k: Tensor | None, phases: Phases, replay: Replay) -> Pair:
        results: Pair = _Replayed.apply(q, k, phases, replay)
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
    def forward(ctx: Any, q: Tensor, k: Tensor | None, phases: Phases, replay: Replay) -> Pair:
        remember(ctx, phases, replay.rotation)
        return replay.run(q, k, phases, None, None)

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor | None) -> tuple[Tensor | None, ...]:
        angles, inverse, _ = recall(ctx)
        return *route(grad_q, grad_k, angles, inverse, None), None, None
