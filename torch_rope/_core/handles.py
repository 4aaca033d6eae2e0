"""An operator takes no Python objects, so a compiled graph hands it a number that stands for one.

The number is a tensor, which lets layers with different objects share one graph.
"""

import itertools
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from torch_rope._core.compat import untraced

_numbers = itertools.count()
_owners: "WeakValueDictionary[int, Any]" = WeakValueDictionary()


def new_handle(owner: object) -> Tensor:
    number = next(_numbers)
    _owners[number] = owner
    with untraced(), torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


def owner_of(handle: Tensor) -> Any:
    owner = _owners.get(int(handle))
    if owner is None:
        raise RuntimeError(
            "the encoding of this compiled attention was deleted; keep it until after backward()"
        )
    return owner
