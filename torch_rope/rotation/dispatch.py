"""The one way into the rotation."""

from typing import Any

import torch
from torch import Tensor

from torch_rope._core.angles import Angles
from torch_rope._core.compat import are_plain, is_eager, may_call_operators
from torch_rope.rotation.autograd import recall, remember, route
from torch_rope.rotation.backends import forced
from torch_rope.rotation.call import (
    Geometry,
    Norms,
    Pair,
    Rotation,
    check_call,
    fuse,
    needs_grad,
    share_a_launch,
    tensors_of,
)
from torch_rope.rotation.compiled import rotate_compiled
from torch_rope.rotation.overlap import check_writable
from torch_rope.rotation.plan import run


def rotate(
    q: Tensor,
    k: Tensor | None,
    angles: Angles,
    geometry: Geometry,
    seq_dim: int,
    inplace: bool = False,
    norms: Norms | None = None,
    k_out: Tensor | None = None,
) -> Pair:
    """Rotate q, and k if given. Where a kernel can write k straight into `k_out`, that is what it returns."""
    if not inplace and may_call_operators():
        return rotate_compiled(q, k, angles, geometry, seq_dim, norms)
    rotation = Rotation(geometry, seq_dim, forced.backend, False)
    if inplace:
        return _rotate_in_place(q, k, angles, rotation, norms)
    return route(q, k, angles, rotation, norms, k_out)


def _rotate_in_place(
    q: Tensor, k: Tensor | None, angles: Angles, rotation: Rotation, norms: Norms | None
) -> Pair:
    tensors = tensors_of(q, k, angles, norms)
    targets = (q,) if k is None else (q, k)
    eager = is_eager() and are_plain(tensors)
    if eager:
        check_writable(targets)
        if not needs_grad(tensors) and share_a_launch(q, k, norms):
            run(q, k, q, k, angles, rotation, fuse(norms))
            torch.autograd.graph.increment_version(targets)
            return q, k
    check_call(q, k, angles, rotation, norms)
    if eager and norms is None and not needs_grad(angles.tensors()):
        for x in targets:  # autograd lets one function change only one view
            _RotateInPlace.apply(x, angles, rotation)
        return q, k
    # The gradients to a norm or to the angles need the input, which is about to be overwritten.
    copies = q.clone(), None if k is None else k.clone()
    new_q, new_k = rotate(*copies, angles, rotation.geometry, rotation.seq_dim, norms=norms)
    return q.copy_(new_q), None if k is None else k.copy_(new_k)


class _RotateInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, angles: Angles, rotation: Rotation) -> Tensor:
        run(x, None, x, None, angles, rotation, None)
        ctx.mark_dirty(x)
        remember(ctx, angles, rotation)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        angles, inverse, _ = recall(ctx)
        return route(grad, None, angles, inverse, None)[0], None, None
