"""Whether tensors are real, so that they can be cached and handed to a kernel as pointers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _has_storage, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_transformed() -> bool:
    """Under vmap, grad or jvp, or forward-mode autograd."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_eager() -> bool:
    """Nothing is recording, faking or transforming torch's operations."""
    return not (is_dynamo_compiling() or _len_torch_dispatch_stack() or is_transformed() or _is_tracing())


def is_exporting() -> bool:
    """torch's own function is true under plain torch.compile too, in 2.11 and earlier."""
    return torch.compiler._is_exporting_flag


def may_call_operators() -> bool:
    """Under torch.compile alone: an exported graph has to run without this package."""
    return is_dynamo_compiling() and not is_exporting() and not is_transformed()


def is_known(fact: bool) -> bool:
    """False where a fact about traced sizes might not hold, so that asking costs no second graph."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(fact)


def are_plain(tensors: tuple[Tensor, ...]) -> bool:
    """The values of each tensor are just what its memory holds."""
    for x in tensors:
        if type(x) not in PLAIN_TYPES or not _has_storage(x) or x.is_neg() or x._is_zerotensor():
            return False
    return True


def is_distributed(x: Tensor) -> bool:
    """Whether `x` is a DTensor, without the cost of importing that class."""
    return hasattr(x, "device_mesh")


def is_readable(x: Tensor) -> bool:
    """Whether the values of `x` can be looked at without waiting for a device or breaking a graph."""
    return x.is_cpu and is_eager() and type(x) in PLAIN_TYPES and _has_storage(x)


def can_wait_for(x: Tensor) -> bool:
    """Whether the values of `x` can be looked at, if need be after waiting for its device."""
    if x.is_cpu:
        return is_readable(x)
    return is_eager() and are_plain((x,)) and not x.is_meta and not is_capturing(x.device)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def distributed_like(value: Tensor, x: Tensor) -> Tensor:
    """`value`, which every rank has, as a replicated DTensor if `x` is a DTensor."""
    if type(x) in PLAIN_TYPES or not is_distributed(x) or is_distributed(value):
        return value
    from torch.distributed.tensor import DTensor, Replicate

    mesh = x.device_mesh  # type: ignore[attr-defined]
    return DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim)


@contextmanager
def untraced() -> Iterator[None]:
    """Real arithmetic on settings, even while a model is built under a fake-tensor mode."""
    with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        yield
