"""Attention in blocks as one operator, for torch.compile.

The loops over blocks depend on the length. Traced, each length would need its own graph; without the
loops, masks and biases would be quadratic. So the compiler is given a call that it does not look into.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, _SetExcludeDispatchKeyGuard

from torch_rope.attention.core import attend
from torch_rope.attention.scorer import with_parameters
from torch_rope.attention.visibility import Visibility
from torch_rope.encodings import PositionEncoding
from torch_rope.encodings.base import encoding_for

# The inputs are q, k, v, the keys' positions and an encoding's parameters: all that can have a gradient.
_ARGUMENTS = (
    "Tensor[] inputs, Tensor? real, Tensor? documents, Tensor? encoding, Tensor? seed, "
    "bool causal, int? window, int? first_head, float scale, float dropout"
)
_READS_VALUES = (torch.Tag.cudagraph_unsafe,)


def attend_opaquely(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Visibility,
    scale: float,
    scorer: PositionEncoding | None,
    dropout: float,
    parameters: Sequence[Tensor],
    first_head: int | None,
) -> Tensor:
    """`attend`, with `parameters` in place of the scorer's own."""
    inputs = [q, k, v] if scorer is None else [q, k, v, seen.positions, *parameters]
    handle = None if scorer is None else scorer._operator_handle
    seed = torch.randint(2**62, (), device=q.device) if dropout else None
    out: Tensor = _forward(
        inputs,
        seen.key_padding_mask,
        seen.documents,
        handle,
        seed,
        seen.causal,
        seen.window,
        first_head,
        scale,
        dropout,
    )
    return out.transpose(1, 2)


def _attend(
    inputs: list[Tensor],
    real: Tensor | None,
    documents: Tensor | None,
    handle: Tensor | None,
    seed: Tensor | None,
    causal: bool,
    window: int | None,
    first_head: int | None,
    scale: float,
    dropout: float,
) -> Tensor:
    """The result is (batch, seq, heads, width)."""
    q, k, v, *rest = inputs
    scorer = None if handle is None else with_parameters(encoding_for(handle), rest[1:], first_head)
    seen = Visibility(causal, window, real, documents, rest[0] if rest else None)
    with nullcontext() if seed is None else _seeded(int(seed), q.device):
        return attend(q, k, v, seen, scale, scorer, dropout).transpose(1, 2)


@torch.library.custom_op(
    "torch_rope::attend", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor", tags=_READS_VALUES
)
def _forward(inputs: list[Tensor], *settings: Any) -> Tensor:
    return _attend(inputs, *settings).contiguous()


@torch.library.custom_op(
    "torch_rope::attend_backward",
    mutates_args=(),
    schema=f"(Tensor grad, bool[] wanted, {_ARGUMENTS}) -> Tensor[]",
    tags=_READS_VALUES,
)
def _gradients(grad: Tensor, wanted: list[bool], inputs: list[Tensor], *settings: Any) -> list[Tensor]:
    """Runs the forward pass again, with autograd, which is switched off inside an operator."""
    with (
        _SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False),
        _SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        inputs = [x.detach().requires_grad_(want) for x, want in zip(inputs, wanted, strict=True)]
        leaves = list(compress(inputs, wanted))
        out = _attend(inputs, *settings)
        if not out.requires_grad:
            return [torch.zeros_like(x, memory_format=torch.contiguous_format) for x in leaves]
        return [x.contiguous() for x in torch.autograd.grad(out, leaves, grad, materialize_grads=True)]


@_forward.register_fake
def _(inputs: list[Tensor], *settings: Any) -> Tensor:
    q, _, v = inputs[:3]
    return v.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3])


@_gradients.register_fake
def _(grad: Tensor, wanted: list[bool], inputs: list[Tensor], *settings: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in compress(inputs, wanted)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.wanted, ctx.numbers = [x.requires_grad for x in inputs[0]], inputs[5:]
    ctx.save_for_backward(*inputs[0], *inputs[1:5])


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    *inputs, real, documents, handle, seed = ctx.saved_tensors
    grads = iter(_gradients(grad, ctx.wanted, inputs, real, documents, handle, seed, *ctx.numbers))
    return [next(grads) if want else None for want in ctx.wanted], *[None] * 9


_forward.register_autograd(_backward, setup_context=_save)


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """So that the second forward pass drops what the first one did."""
    source: Any = torch.random if device.type == "cpu" else torch.get_device_module(device)
    where = () if device.type == "cpu" else (device,)
    before = source.get_rng_state(*where)
    source.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), *where)
    try:
        yield
    finally:
        source.set_rng_state(before, *where)
