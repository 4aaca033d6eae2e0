"""Carries a call's positions from the entry of a stack to its layers, which may have no argument for them.

Each thread has its own. Gradient checkpointing runs a layer again after the call has ended, so a layer
also files the positions under its input, which the checkpoint keeps alive.
"""

import threading
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_rope._core.compat import is_eager

_local = threading.local()
_by_input: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class Positions(NamedTuple):
    """What a stack of text layers was told about its tokens, each as (batch or 1, seq)."""

    given: Tensor | None = None  # the caller's own
    counted: Tensor | None = None  # those, or else the count of real tokens, cached ones included


def positions() -> Positions:
    return getattr(_local, "positions", None) or Positions()


def set_positions(present: Positions | None) -> Positions | None:
    """Returns the earlier ones."""
    earlier, _local.positions = getattr(_local, "positions", None), present
    return earlier


def grid() -> tuple[int, int]:
    """The rows and columns of patches in this thread's latest image."""
    latest: tuple[int, int] | None = getattr(_local, "grid", None)
    if latest is None:
        raise ValueError("this layer takes its positions from the patch embedding, which has not been called")
    return latest


class SendsGrid:
    """Goes ahead of the convolution that cuts an image into patches."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        patches = super().forward(*args, **kwargs)  # type: ignore[misc]
        _local.grid = patches.shape[-2], patches.shape[-1]
        return patches


class RecallsPositions:
    """Goes ahead of a layer, so that a second run on the same input has the positions of the first."""

    training: bool

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = first_tensor(args, kwargs)
        if not (self.training and x is not None and is_eager()):
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        present = getattr(_local, "positions", None), getattr(_local, "grid", None)
        if present[0] is not None:  # inside a call of the stack, which may have been given this input before
            _by_input.pop(x.untyped_storage(), None)
        _local.positions, _local.grid = _by_input.setdefault(x.untyped_storage(), present)
        try:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        finally:
            _local.positions, _local.grid = present


def first_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """A layer's hidden states."""
    tensors = [
        each for each in (*args, kwargs.get("hidden_states"), *kwargs.values()) if torch.is_tensor(each)
    ]
    return tensors[0] if tensors else None


def by_name(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments. Traced code does not join dicts with |, which torch 2.6 cannot compile."""
    return {**{name: args[index] for index, name in enumerate(names[: len(args)])}, **kwargs}


def replaced(args: tuple[Any, ...], kwargs: dict[str, Any], old: Any, new: Any) -> tuple[Any, Any]:
    return (
        tuple(new if each is old else each for each in args),
        {name: new if each is old else each for name, each in kwargs.items()},
    )
