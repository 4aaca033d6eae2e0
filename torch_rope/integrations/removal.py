"""Take out what a stack does with positions inside its layers: rotations and biases."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torch_rope.integrations.editing import Unrecognised, add_mixin
from torch_rope.integrations.patching import rotary_modules, rotations_of
from torch_rope.integrations.rotary_functions import FusedRotation
from torch_rope.integrations.rows import GivesZeros
from torch_rope.integrations.tables import empty_table

# Attributes that make a layer use positions in a way that a short input does not show.
_SWITCHES = ("attn_temperature_tuning",)


@dataclass(frozen=True)
class Unrotated:
    """Takes the arguments of a rotary function, and returns its inputs."""

    rotation: FusedRotation

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        q, k, _ = self.rotation.bind(args, kwargs)
        return q if k is None else (q, k)


def unrotated(module: nn.Module) -> dict[str, Unrotated]:
    """Bindings for the rotary functions that a module calls. One that is not known gets angles of zero."""
    with suppress(Unrecognised):
        return {name: Unrotated(each) for name, each in rotations_of(module).items()}
    return {}


class TurnsNothing:
    """Goes ahead of a module that makes rotary tables."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tables = super().forward(*args, **kwargs)  # type: ignore[misc]
        if isinstance(tables, Tensor):  # cos + i sin, or else the angles
            return torch.ones_like(tables) if tables.is_complex() else torch.zeros_like(tables)
        return torch.ones_like(tables[0]), torch.zeros_like(tables[1]), *tables[2:]


class BuildsNoBias:
    """Goes ahead of T5's attention, which would work out a bucket for every pair of tokens."""

    def compute_bias(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        return self.relative_attention_bias.weight.new_zeros(1, 1, 1, 1)  # type: ignore[no-any-return]


def stop_rotation(stack: nn.Module) -> list[str]:
    """Returns the names of the modules that made tables."""
    makers = {name: module for name, (module, _) in rotary_modules(stack).items()}
    for module in makers.values():
        add_mixin(module, TurnsNothing)
    for module in stack.modules():
        for switch in _SWITCHES:
            if vars(module).get(switch):
                setattr(module, switch, False)
                module._switched_off = switch  # type: ignore[assignment]
    return list(makers)


def remove_bias_table(stack: nn.Module, name: str) -> None:
    empty_table(stack, f"{name}.weight")
    add_mixin(stack.get_submodule(name), GivesZeros)
    holder = stack.get_submodule(name.rpartition(".")[0])
    if hasattr(holder, "compute_bias") and name.endswith("relative_attention_bias"):
        add_mixin(holder, BuildsNoBias)
