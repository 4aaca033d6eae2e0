"""Checks on the values of tensors that hold in a compiled graph, and in a decode step on a GPU."""

from torch import Tensor

from torch_rope._core.compat import assert_on_device, can_wait_for, is_readable


def may_read(x: Tensor, decoding: bool) -> bool:
    """A graph cannot read a tensor's values, and a decode step must not wait for a GPU to give them."""
    return is_readable(x) if decoding else can_wait_for(x)


def require(condition: Tensor | bool, message: str, *, decoding: bool = False) -> None:
    """Raise unless the one value in `condition` is true. If it may not be read, its device asserts it."""
    if isinstance(condition, Tensor) and not may_read(condition, decoding):
        assert_on_device(condition, message)
    elif not condition:
        raise ValueError(message)
