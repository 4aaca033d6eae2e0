"""Rotary attention for a transformers layer that has none: rotate what its projections return."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_rope.encodings import RotaryEmbedding
from torch_rope.integrations import hf_compat
from torch_rope.integrations.editing import View, override, restore


def set_rotation(attention: nn.Module, rope: RotaryEmbedding | None, projections: tuple[str, ...]) -> None:
    """`projections` names the query and key projections, or one fused projection of q, k and v."""
    if rope is None:
        restore(attention)
        vars(attention).pop("_rotation", None)
        return
    if rope.reads_length:
        raise ValueError(
            f"encoding has scaling={rope.scaling!r}, which depends on the length, but this model counts "
            "padding as length and caches rotated keys; use a fixed rule such as NTK or YaRN"
        )
    # In a tuple, the encoding is not registered, so the layers share it and the state dict has it once.
    attention._rotation = rope, projections  # type: ignore[assignment]
    override(attention, RotatesProjections)


class RotatesProjections:
    """Runs the stock forward on a view of the layer, whose projections rotate.

    The positions live in that view for one call. Kept on the layer, they would be stale when gradient
    checkpointing runs it again, and shared between threads.
    """

    _rotation: tuple[RotaryEmbedding, tuple[str, ...]]
    _stock_class: type[nn.Module]
    layer_idx: int

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        rope, names = self._rotation
        args, kwargs, positions = hf_compat.receive_positions(args, kwargs)
        cache = hf_compat.find_cache(*args, *kwargs.values())
        offset = cache.get_seq_length(self.layer_idx) if positions is None and cache is not None else 0
        rotate = partial(rope, positions=positions, offset=offset, seq_dim=1)
        projections = _Projections([getattr(self, name) for name in names], rotate, rope.head_dim)
        replaced = {name: partial(projections.project, index) for index, name in enumerate(names)}
        return self._stock_class.forward(View(self, replaced), *args, **kwargs)


class _Projections:
    """One call's projections. Whichever is asked for first runs them all, so the encoding is called once."""

    def __init__(self, modules: list[nn.Module], rotate: Any, head_dim: int) -> None:
        self._modules, self._rotate, self._head_dim = modules, rotate, head_dim
        self._results: list[Tensor] = []

    def project(self, index: int, x: Tensor) -> Tensor:
        if not self._results:
            heads = [module(x).unflatten(-1, (-1, self._head_dim)) for module in self._modules]
            if len(heads) == 1:
                q, k, v = heads[0].chunk(3, dim=2)
                self._results = [torch.cat((*self._rotate(q, k), v), dim=2)]
            else:
                self._results = list(self._rotate(*heads))
        return self._results[index].flatten(-2)
