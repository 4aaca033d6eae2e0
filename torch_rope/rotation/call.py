"""What a call to the rotation consists of, and its checks, for every backend."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_rope._core.angles import Angles, CosSin, with_heads
from torch_rope._core.checks import describe
from torch_rope._core.inputs import by_axis

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Geometry(NamedTuple):
    """Which channels pair up: `rotary_dim` of them, from `start`."""

    head_dim: int
    rotary_dim: int
    start: int
    interleaved: bool
    additive: bool = False  # see additive.py


class Norm(NamedTuple):
    """An RMS norm over the head, applied before the rotation."""

    weight: Tensor
    eps: float


Norms = tuple[Norm | None, Norm | None]
Pair = tuple[Tensor, Any]  # q, and k or None


class Rotation(NamedTuple):
    """The settings of a call. `backend` is None where the choice is automatic."""

    geometry: Geometry
    seq_dim: int
    backend: str | None
    inverse: bool
    compiled: bool = False  # torch.compile is tracing, so a kernel is called as an operator


class Fused(NamedTuple):
    """The norms of a kernel launch. With their `inputs`, the launch is the backward pass."""

    q: Norm
    k: Norm
    inputs: tuple[Tensor, Tensor] | None = None


# (q, k, q_out, k_out, angles, fused) -> in a fused backward pass, the weights' gradients as (2, head_dim).
Launch = Callable[[Tensor, Tensor, Tensor, Tensor, Angles, Fused | None], Tensor | None]


class Example(NamedTuple):
    """The call that a backend makes a `Launch` from, for all calls with the same shapes and strides.

    Tensors are (batch, heads, seq, head_dim) views. Where q comes alone, k has no heads.
    """

    rotation: Rotation
    sources: tuple[Tensor, Tensor]
    targets: tuple[Tensor, Tensor]
    norm_inputs: tuple[Tensor, Tensor]
    angles: Angles
    fused: Fused | None


def tensors_of(q: Tensor, k: Tensor | None, angles: Angles, norms: Norms | None) -> tuple[Tensor, ...]:
    tensors = ((q,) if k is None else (q, k)) + angles.tensors()
    for norm in norms or ():
        if norm is not None:
            tensors += (norm.weight,)
    return tensors


def needs_grad(tensors: tuple[Tensor, ...]) -> bool:
    if torch.is_grad_enabled():
        for x in tensors:
            if x.requires_grad:
                return True
    return False


def share_a_launch(q: Tensor, k: Tensor | None, norms: Norms | None) -> bool:
    if k is not None and q.dtype is not k.dtype:
        return False
    if norms is None:
        return True
    q_norm, k_norm = norms
    return q_norm is not None and k_norm is not None and q_norm.weight.dtype is k_norm.weight.dtype


def fuse(norms: Norms | None) -> Fused | None:
    return None if norms is None or norms[0] is None or norms[1] is None else Fused(norms[0], norms[1])


def heads_first(x: Tensor, seq_dim: int) -> Tensor:
    """A view of `x` as (batch, heads, seq, head_dim)."""
    if x.ndim == 3:
        return x.transpose(0, 1)[None]
    return x if seq_dim in (2, -2) else x.transpose(1, 2)


def restore_layout(x: Tensor, ndim: int, seq_dim: int) -> Tensor:
    """The inverse of `heads_first`."""
    return x[0].transpose(0, 1) if ndim == 3 else heads_first(x, seq_dim)


def broadcast_strides(x: Tensor) -> list[int]:
    """Strides, with 0 for each dimension of size 1."""
    return [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]


def angle_strides(angles: Angles) -> list[int]:
    """Strides over (batch, heads, seq) of given rows, or over (batch, axes, seq) of positions."""
    if isinstance(angles, CosSin):
        return broadcast_strides(with_heads(angles.cos))[:3]
    if angles.positions is None:
        return [0, 0, 0]
    return broadcast_strides(by_axis(angles.positions).transpose(0, 1))


def batch_and_seq(x: Tensor, seq_dim: int, name: str = "q") -> tuple[int, int]:
    if not isinstance(x, Tensor) or x.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} is {describe(x)}; expected a float16, bfloat16, float32 or float64 tensor")
    shape = x.shape
    if len(shape) == 4 and seq_dim in (-2, 2, 1, -3):
        return shape[0], shape[seq_dim]
    if len(shape) == 3 and seq_dim in (0, -3):
        return 1, shape[0]
    raise ValueError(
        f"{name} has shape {tuple(shape)} with seq_dim={seq_dim}; expected (batch, heads, seq, head_dim) with "
        "seq_dim=-2, (batch, seq, heads, head_dim) with seq_dim=1, or (tokens, heads, head_dim) with seq_dim=0"
    )


def check_call(q: Tensor, k: Tensor | None, angles: Angles, rotation: Rotation, norms: Norms | None) -> None:
    geometry, seq_dim = rotation.geometry, rotation.seq_dim
    named = [("x", q)] if k is None else [("q", q), ("k", k)]
    for (name, x), norm in zip(named, (norms or (None, None))[: len(named)], strict=True):
        batch, seq = batch_and_seq(x, seq_dim, name)
        if x.shape[-1] != geometry.head_dim:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}; its last dimension must be head_dim={geometry.head_dim}"
            )
        if norm is not None and norm.weight.dtype not in FLOAT_DTYPES:
            raise TypeError(f"{name}_norm's weight is {norm.weight.dtype}; expected 16, 32 or 64-bit floats")
        if norm is not None and (norm.weight.shape != x.shape[-1:] or norm.weight.device != x.device):
            raise ValueError(
                f"{name}_norm has shape {tuple(norm.weight.shape)} on {norm.weight.device}; "
                f"expected (head_dim,) = ({geometry.head_dim},) on {x.device}"
            )
    if k is not None:
        if q.ndim != k.ndim or batch_and_seq(q, seq_dim) != (batch, seq):
            raise ValueError(
                f"q has shape {tuple(q.shape)} and k {tuple(k.shape)}; with seq_dim={seq_dim} they may differ "
                "in heads only. For different lengths, call rotate() on each with its own positions"
            )
        if q.device != k.device:
            raise ValueError(f"q is on {q.device} and k on {k.device}; they must be on one device")
    heads_dim = 1 if seq_dim in (2, -2) else -2
    angles.check(batch, [x.shape[heads_dim] for _, x in named], seq, geometry.rotary_dim // 2)
