"""The out-of-place rotation for any kind of tensor, and its gradients, on every backend."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from torch_rope._core.angles import Angles, CosSin, PositionAngles, compute_dtype
from torch_rope._core.compat import are_plain, is_distributed, is_eager
from torch_rope.rotation import reference
from torch_rope.rotation.call import (
    Fused,
    Norm,
    Norms,
    Pair,
    Rotation,
    check_call,
    fuse,
    heads_first,
    needs_grad,
    restore_layout,
    share_a_launch,
    tensors_of,
)
from torch_rope.rotation.operator import run_traced
from torch_rope.rotation.replay import find_replay, run_into_new


def route(
    q: Tensor,
    k: Tensor | None,
    angles: Angles,
    rotation: Rotation,
    norms: Norms | None,
    k_out: Tensor | None = None,
) -> Pair:
    """Use a backend where the tensors allow it, and the definition where they do not."""
    if is_eager() and (replay := find_replay(q, k, angles, rotation, norms, k_out)):
        if replay.requires_grad and torch.is_grad_enabled():
            return _record(q, k, angles, rotation, fuse(norms))
        return replay.run(q, k, angles, fuse(norms), k_out)
    check_call(q, k, angles, rotation, norms)
    if is_distributed(q):
        from torch_rope.rotation.sharded import rotate_shards

        return rotate_shards(q, k, angles, rotation, norms)
    tensors = tensors_of(q, k, angles, norms)
    if not _can_launch(tensors, rotation):
        return _rotate_by_definition(q, k, angles, rotation, norms)
    if k is not None and not share_a_launch(q, k, norms):
        q_norms, k_norms = (None if norm is None else (norm, norm) for norm in norms or (None, None))
        return route(q, None, angles, rotation, q_norms)[0], route(k, None, angles, rotation, k_norms)[0]
    if needs_grad(tensors):
        return _record(q, k, angles, rotation, fuse(norms))
    return _launch(q, k, angles, rotation, fuse(norms))[:2]


def _can_launch(tensors: tuple[Tensor, ...], rotation: Rotation) -> bool:
    if rotation.compiled:
        return not any(map(is_traceable_wrapper_subclass, tensors))
    return is_eager() and are_plain(tensors)


def _rotate_by_definition(
    q: Tensor, k: Tensor | None, angles: Angles, rotation: Rotation, norms: Norms | None
) -> Pair:
    geometry, seq_dim, backend, inverse, _ = rotation
    if backend not in (None, "torch") and not inverse:
        raise RuntimeError(
            f"backend {backend!r} cannot serve this call: a kernel needs ordinary tensors, "
            "outside vmap, jvp, export and dispatch modes. Leave use_backend out"
        )
    cos, sin = angles.rows(k if k is not None and k.dtype is torch.float64 else q, q.shape[seq_dim])
    rows = CosSin(cos, -sin if inverse else sin)
    q_out, k_out = (
        None
        if x is None
        else restore_layout(reference.rotate(heads_first(x, seq_dim), rows, geometry, norm), x.ndim, seq_dim)
        for x, norm in zip((q, k), norms or (None, None), strict=True)
    )
    assert q_out is not None
    return q_out, k_out


def _record(q: Tensor, k: Tensor | None, angles: Angles, rotation: Rotation, fused: Fused | None) -> Pair:
    """Launch a backend on a checked call, and tell autograd."""
    trained: tuple[Tensor | None, ...] = (None, None)
    if isinstance(angles, CosSin) and needs_grad(angles):
        trained = angles = angles.rows(q, q.shape[rotation.seq_dim])
    weights = (None, None) if fused is None else (fused.q.weight, fused.k.weight)
    eps = None if fused is None else (fused.q.eps, fused.k.eps)
    result: Pair = _Rotate.apply(
        q, k, *weights, *trained, (None if trained[0] is not None else angles, rotation, eps)
    )
    return result


def remember(ctx: Any, angles: Angles, rotation: Rotation, *others: Tensor | None) -> None:
    """Tensors go through `save_for_backward`, so that autograd notices if they are changed."""
    if isinstance(angles, CosSin):
        ctx.inv_freq, ctx.offset = None, 0
        ctx.save_for_backward(angles.cos, angles.sin, *others)
    else:
        ctx.inv_freq, ctx.offset = angles.inv_freq, angles.offset
        ctx.save_for_backward(_savable(angles.positions), None, *others)
    geometry, seq_dim, backend, inverse, compiled = rotation
    ctx.inverse = Rotation(geometry, seq_dim, backend, not inverse, compiled)


def recall(ctx: Any) -> tuple[Angles, Rotation, list[Any]]:
    first, second, *others = ctx.saved_tensors
    return (
        CosSin(first, second) if ctx.inv_freq is None else PositionAngles(ctx.inv_freq, first, ctx.offset),
        ctx.inverse,
        others,
    )


def _savable(positions: Tensor | None) -> Tensor | None:
    """Positions made once under inference_mode are often used again for training."""
    return (
        positions.clone() if positions is not None and is_eager() and positions.is_inference() else positions
    )


def _launch(
    q: Tensor, k: Tensor | None, angles: Angles, rotation: Rotation, fused: Fused | None
) -> tuple[Tensor, Any, Any]:
    return (run_traced if rotation.compiled else run_into_new)(q, k, angles, rotation, fused)


class _Rotate(torch.autograd.Function):
    """The backward pass of a rotation is the rotation by the opposite angles."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor | None,
        q_weight: Any,
        k_weight: Any,
        cos: Any,
        sin: Any,
        settings: tuple[Angles | None, Rotation, tuple[float, float] | None],
    ) -> Pair:
        fixed, rotation, eps = settings
        angles = CosSin(cos, sin) if fixed is None else fixed
        fused = None if eps is None else Fused(Norm(q_weight, eps[0]), Norm(k_weight, eps[1]))
        ctx.eps, ctx.trains_rows = eps, fixed is None
        inputs = (q, k) if fixed is None or eps is not None else (None, None)
        remember(ctx, angles, rotation, *inputs, q_weight, k_weight)
        q_out, k_out, _ = _launch(q, k, angles, rotation, fused)
        return q_out, k_out

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor | None) -> tuple[Tensor | None, ...]:
        angles, inverse, (q, k, q_weight, k_weight) = recall(ctx)
        fused = None
        if ctx.eps is not None:
            fused = Fused(Norm(q_weight, ctx.eps[0]), Norm(k_weight, ctx.eps[1]), (q, q if k is None else k))
            grads = _backward_with_norms(grad_q, grad_k, angles, inverse, fused)
        else:
            grads = (*route(grad_q, grad_k, angles, inverse, None), None, None)
        if not (isinstance(angles, CosSin) and ctx.trains_rows):
            return *grads, None, None, None
        total = _row_gradients(grad_q, q, fused and fused.q, angles.cos, inverse)
        if grad_k is not None:
            total = total + _row_gradients(grad_k, k, fused and fused.k, angles.cos, inverse)
        grad_cos, grad_sin = reference.pairs_of(total, inverse.geometry)
        return *grads, grad_cos, grad_sin if inverse.inverse else -grad_sin, None


def _row_gradients(grad: Tensor, x: Tensor, norm: Norm | None, cos: Tensor, rotation: Rotation) -> Tensor:
    """The gradients to cos and sin, as the two channels of each pair."""
    geometry, seq_dim, backend, _, compiled = rotation
    batch, heads, seq, _ = cos.shape
    if x.numel() == 0:
        return cos.new_zeros(batch, heads, seq, geometry.head_dim)
    grad, x = heads_first(grad, seq_dim), heads_first(x, seq_dim)
    if x.dtype is not cos.dtype:
        grad, x = grad.to(cos.dtype), x.to(cos.dtype)
    # As complex numbers they are grad * conj(x), which is one more turn.
    by_x = CosSin(*reference.pairs_of(reference.normalize(x, norm), geometry))
    products = route(grad, None, by_x, Rotation(geometry, -2, backend, True, compiled), None)[0]
    if heads not in (1, x.shape[1]):
        products = products.unflatten(1, (heads, -1)).sum(2)
    return products.sum_to_size(batch, heads, seq, geometry.head_dim)


def _backward_with_norms(
    grad_q: Tensor, grad_k: Tensor | None, angles: Angles, inverse: Rotation, fused: Fused
) -> tuple[Tensor | None, ...]:
    """Gradients to q, k and their norms' weights. Autograd casts each to its input's dtype."""
    grads = (grad_q,) if grad_k is None else (grad_q, grad_k)
    if not torch.is_grad_enabled() and _can_launch(grads, inverse):
        grad_q, grad_k, weight_grads = _launch(grad_q, grad_k, angles, inverse, fused)
        return grad_q, grad_k, weight_grads[0], weight_grads[1]
    # A higher derivative or a batch of gradients: take the steps one by one, in torch.
    results: list[Any] = [None] * 4
    assert fused.inputs is not None
    for side, grad in enumerate(grads):
        turned_back = route(grad.to(compute_dtype(grad.dtype)), None, angles, inverse, None)[0]
        results[side], results[side + 2] = reference.norm_gradients(
            turned_back, fused.inputs[side], (fused.q, fused.k)[side]
        )
    return tuple(results)
