"""Models repeat a few calls, and a small one's time would go to reading shapes in Python. This recognises them.

The recogniser is the check that torch.compile puts in front of a graph: it compares type, dispatch keys,
dtype, device, shape, strides and requires_grad. Anything that it has not seen is checked and planned first.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards, _empty_strided_cpu  # type: ignore[attr-defined]

from torch_rope._core.angles import Angles
from torch_rope._core.compat import are_plain
from torch_rope.rotation.call import Fused, Launch, Norms, Pair, Rotation, fuse, share_a_launch, tensors_of
from torch_rope.rotation.plan import launch_for, run

_MAX_SETTINGS = 256
_MAX_CALLS_PER_SETTING = 6


@dataclass(frozen=True, slots=True)
class Replay:
    """A checked and planned call."""

    matches: Callable[..., bool]
    rotation: Rotation
    requires_grad: bool
    new_q: Callable[[], Tensor]
    new_k: Callable[[], Tensor]
    launch: Launch

    def run(
        self, q: Tensor, k: Tensor | None, angles: Angles, fused: Fused | None, k_out: Tensor | None
    ) -> Pair:
        """Without autograd."""
        q_out = self.new_q()
        if k is None:
            self.launch(q, q, q_out, q_out, angles, fused)
            return q_out, None
        if k_out is None:
            k_out = self.new_k()
        self.launch(q, k, q_out, k_out, angles, fused)
        return q_out, k_out


_recent: dict[Hashable, tuple[Replay, ...]] = {}


def find_replay(
    q: Tensor,
    k: Tensor | None,
    angles: Angles,
    rotation: Rotation,
    norms: Norms | None,
    k_out: Tensor | None,
) -> Replay | None:
    """In eager mode. None unless one launch on plain tensors serves the call."""
    tensors, norm_settings = tensors_of(q, k, angles, norms), None
    if norms is not None:
        q_norm, k_norm = norms
        if q_norm is None or k_norm is None:
            return None
        shared = q_norm.weight is k_norm.weight  # the recogniser rejects a tensor that it is shown twice
        tensors, norm_settings = tensors[:-1] if shared else tensors, (q_norm.eps, k_norm.eps, shared)
    if k_out is not None:
        tensors += (k_out,)
    settings = (rotation, angles.kind(), norm_settings, k is None, k_out is None, len(tensors))
    for replay in _recent.get(settings, ()):
        if replay.matches(*tensors):
            return replay
    if not (are_plain(tensors) and share_a_launch(q, k, norms) and _fits(k, k_out)):
        return None
    replay = _plan(tensors, k, k_out, angles, rotation, fuse(norms))
    if len(_recent) >= _MAX_SETTINGS:
        _recent.clear()
    _recent[settings] = (replay, *_recent.get(settings, ())[: _MAX_CALLS_PER_SETTING - 1])
    return replay


def _fits(k: Tensor | None, k_out: Tensor | None) -> bool:
    if k is None or k_out is None:
        return k_out is None
    return (k_out.shape, k_out.dtype, k_out.device) == (k.shape, k.dtype, k.device)


def _plan(
    tensors: tuple[Tensor, ...],
    k: Tensor | None,
    k_out: Tensor | None,
    angles: Angles,
    rotation: Rotation,
    fused: Fused | None,
) -> Replay:
    q = tensors[0]
    q_out = torch.empty_like(q)
    if k_out is None:
        k_out = q_out if k is None else torch.empty_like(k)
    return new_replay(
        tensors, rotation, q_out, k_out, launch_for(q, k, q_out, k_out, angles, rotation, fused)
    )


def new_replay(
    tensors: tuple[Tensor, ...], rotation: Rotation, q_out: Tensor, k_out: Tensor, launch: Launch
) -> Replay:
    """For inputs like `tensors`, and new outputs like the given ones."""
    guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    requires_grad = any(x.requires_grad for x in tensors)
    return Replay(guards.check, rotation, requires_grad, _allocator(q_out), _allocator(k_out), launch)


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    if like.is_cpu:
        return partial(_empty_strided_cpu, tuple(like.shape), like.stride(), like.dtype)
    return partial(torch.empty_strided, like.shape, like.stride(), dtype=like.dtype, device=like.device)


def run_into_new(
    q: Tensor, k: Tensor | None, angles: Angles, rotation: Rotation, fused: Fused | None
) -> tuple[Tensor, Any, Any]:
    """Rotated q and k without autograd, and the norm weights' gradients of a fused backward pass."""
    if fused is None or fused.inputs is None:
        replay = find_replay(q, k, angles, rotation, fused and (fused.q, fused.k), None)
        if replay is not None:
            return *replay.run(q, k, angles, fused, None), None
    q_out, k_out = torch.empty_like(q), None if k is None else torch.empty_like(k)
    return q_out, k_out, run(q, k, q_out, k_out, angles, rotation, fused)
