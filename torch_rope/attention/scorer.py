"""An encoding that acts on the scores, with other tensors in place of its parameters."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_rope.encodings import PositionEncoding


def with_parameters(
    scorer: PositionEncoding, parameters: Sequence[Tensor], first_head: int | None
) -> PositionEncoding:
    """A view of `scorer`, which stays as it is. `parameters` are in the order of `scorer.parameters()`."""
    view: PositionEncoding = _view(scorer, dict(zip(scorer.parameters(), parameters, strict=True)))
    view.first_head = first_head
    return view


def _view(module: Any, replacements: dict[Any, Tensor]) -> Any:
    view = object.__new__(type(module))
    view.__dict__.update(
        module.__dict__,
        _parameters={name: replacements.get(value) for name, value in module._parameters.items()},
        _modules={
            name: None if child is None else _view(child, replacements)
            for name, child in module._modules.items()
        },
    )
    return view
