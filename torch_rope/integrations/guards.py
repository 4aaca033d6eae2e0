"""Checks on the values of tensors that hold in a compiled graph too."""

import torch
from torch import Tensor

from torch_rope._core.compat import can_wait_for


def require(condition: Tensor | bool, message: str) -> None:
    """Raise unless the one value in `condition` is true. A graph raises a RuntimeError when it runs."""
    if isinstance(condition, Tensor) and not can_wait_for(condition):
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)


def write_count(x: Tensor) -> int:
    """How often a tensor was changed in place. One made in inference mode keeps no count."""
    return 0 if x.is_inference() else x._version
