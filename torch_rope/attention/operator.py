"""Windowed and packed attention as one operator, for torch.compile.

Their loops over blocks depend on the length. Traced, each length would need its own graph; without the
loops, the mask would be quadratic. So the compiler is given a call that it does not look into.
"""

from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, _SetExcludeDispatchKeyGuard

from torch_rope.attention.core import attend
from torch_rope.attention.visibility import Visibility

_READS_VALUES = (torch.Tag.cudagraph_unsafe,)


@torch.library.custom_op("torch_rope::attend", mutates_args=(), tags=_READS_VALUES)
def attend_opaquely(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    window: int | None,
    real: Tensor | None,
    documents: Tensor | None,
    scale: float,
) -> Tensor:
    """The result is (batch, seq, heads, width)."""
    return attend(q, k, v, Visibility(causal, window, real, documents), scale).transpose(1, 2).contiguous()


@torch.library.custom_op("torch_rope::attend_backward", mutates_args=(), tags=_READS_VALUES)
def _gradients(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    window: int | None,
    real: Tensor | None,
    documents: Tensor | None,
    scale: float,
) -> list[Tensor]:
    """Runs the forward pass again, with autograd, which is switched off inside an operator."""
    with (
        _SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False),
        _SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
        out = attend(q, k, v, Visibility(causal, window, real, documents), scale)
        return [x.contiguous() for x in torch.autograd.grad(out, (q, k, v), grad.transpose(1, 2))]


@attend_opaquely.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3])


@_gradients.register_fake
def _(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (q, k, v)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    q, k, v, ctx.causal, ctx.window, real, documents, ctx.scale = inputs
    ctx.save_for_backward(q, k, v, real, documents)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, real, documents = ctx.saved_tensors
    return *_gradients(grad, q, k, v, ctx.causal, ctx.window, real, documents, ctx.scale), *[None] * 5


attend_opaquely.register_autograd(_backward, setup_context=_save)
