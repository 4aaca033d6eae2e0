"""Decoding repeats one tiny call, whose time would go to reading shapes in Python. This recognises it in one step.

The recogniser is the check that torch.compile puts in front of a graph: it compares type, dispatch keys,
dtype, device, shape, strides and requires_grad. Anything that it has not seen takes the checked path.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch._C._dynamo.guards import TensorGuards, _empty_strided_cpu  # type: ignore[attr-defined]

from torch_rope.angles import Angles
from torch_rope.kernels.autograd import Pair, fuse, needs_grad, share_a_launch, tensors_of
from torch_rope.kernels.call import Fused, Geometry, Launch, Norms, Rotation
from torch_rope.kernels.launch import launch_for
from torch_rope.tracing import are_plain

_MAX_SETTINGS = 256
_MAX_CALLS_PER_SETTING = 6


class _Replay(NamedTuple):
    matches: Callable[..., bool]
    new_q: Callable[[], Tensor]
    new_k: Callable[[], Tensor]
    launch: Launch


_recent: dict[Hashable, tuple[_Replay, ...]] = {}


def rotate_directly(
    q: Tensor,
    k: Tensor | None,
    angles: Angles,
    geometry: Geometry,
    seq_dim: int,
    backend: str | None,
    norms: Norms | None,
    k_out: Tensor | None,
) -> Pair | None:
    """In eager mode. None if the call needs more than one launch on plain tensors, or autograd."""
    tensors = tensors_of(q, k, angles, norms)
    fused = eps = None
    if norms is not None:
        if (fused := fuse(norms)) is None:
            return None
        eps = fused.q.eps, fused.k.eps
    if k_out is not None:
        tensors += (k_out,)
    settings = (geometry, seq_dim, backend, is_grad_enabled(), angles.kind(), eps, k is None, len(tensors))
    for replay in _recent.get(settings, ()):
        if replay.matches(*tensors):
            break
    else:
        if (
            not are_plain(tensors)
            or needs_grad(tensors)
            or not share_a_launch(q, k, norms)
            or not _fits(k, k_out)
        ):
            return None
        replay = _plan(tensors, k, k_out, angles, Rotation(geometry, seq_dim, backend, False), fused)
        if len(_recent) >= _MAX_SETTINGS:
            _recent.clear()
        _recent[settings] = (replay, *_recent.get(settings, ())[: _MAX_CALLS_PER_SETTING - 1])
    _, new_q, new_k, launch = replay
    q_out = new_q()
    if k is None:
        launch(q, q, q_out, q_out, angles, fused)
        return q_out, None
    if k_out is None:
        k_out = new_k()
    launch(q, k, q_out, k_out, angles, fused)
    return q_out, k_out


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
) -> _Replay:
    q = tensors[0]
    q_out = torch.empty_like(q)
    if k_out is None:
        k_out = q_out if k is None else torch.empty_like(k)
    launch = launch_for(q, k, q_out, k_out, angles, rotation, fused)
    guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return _Replay(guards.check, _allocator(q_out), _allocator(k_out), launch)


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    if like.is_cpu:
        return partial(_empty_strided_cpu, tuple(like.shape), like.stride(), like.dtype)
    return partial(torch.empty_strided, like.shape, like.stride(), dtype=like.dtype, device=like.device)
