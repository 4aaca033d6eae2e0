"""Rotary attention for a transformers layer that has none: rotate what its projections return."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_rope.encodings import RotaryEmbedding
from torch_rope.integrations.editing import View, override, restore

GRID_POSITIONS = "grid_positions"  # the keyword under which a vision model passes them down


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
        positions = kwargs.pop(GRID_POSITIONS, kwargs.get("position_ids"))
        cache = kwargs.get("cache")
        offset = cache.get_seq_length(self.layer_idx) if positions is None and cache is not None else 0
        rotate = partial(rope.rotate, positions=positions, offset=offset, seq_dim=1)
        fused = len(names) == 1
        replaced = {
            name: partial(_project, getattr(self, name), rotate, rope.head_dim, fused) for name in names
        }
        return self._stock_class.forward(View(self, replaced), *args, **kwargs)


def _project(
    projection: nn.Module, rotate: Callable[..., Tensor], head_dim: int, fused: bool, x: Tensor
) -> Tensor:
    heads = projection(x).unflatten(-1, (-1, head_dim))
    if not fused:
        return rotate(heads).flatten(-2)
    queries_and_keys, values = heads.split(heads.shape[2] // 3 * 2, dim=2)
    return torch.cat((rotate(queries_and_keys), values), dim=2).flatten(-2)
