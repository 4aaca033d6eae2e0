"""From a recipe to its encoding."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch_rope.config.description import Recipe
from torch_rope.encodings import (
    ALiBi,
    LearnedEmbedding,
    LearnedGridEmbedding,
    PositionEncoding,
    Rectified,
    RotaryEmbedding,
    SinusoidalEmbedding,
    T5Bias,
    Zoned,
)

CLASSES: dict[str, type[PositionEncoding]] = {
    "rotary": RotaryEmbedding,
    "learned": LearnedEmbedding,
    "learned_grid": LearnedGridEmbedding,
    "sinusoidal": SinusoidalEmbedding,
    "alibi": ALiBi,
    "relative_bias": T5Bias,
}
# The methods of `extend_context` that wrap each layer's rotary encoding.
FAR_KEY_CLASSES: dict[str, Any] = {"zoned": Zoned, "rectified": Rectified}
ROTARY_KINDS = ("rotary", *FAR_KEY_CLASSES)


def build(recipe: Recipe) -> PositionEncoding:
    if recipe.kind in FAR_KEY_CLASSES:
        inner = rotary_settings(recipe)
        own = {name: value for name, value in recipe.settings.items() if name not in inner}
        return FAR_KEY_CLASSES[recipe.kind](RotaryEmbedding(**inner), **own)  # type: ignore[no-any-return]
    return CLASSES[recipe.kind](**recipe.settings)


def rotary_settings(recipe: Recipe) -> dict[str, Any]:
    """The arguments of the `RotaryEmbedding` in a recipe of one of the `ROTARY_KINDS`."""
    outer = FAR_KEY_CLASSES[recipe.kind]._settings if recipe.kind in FAR_KEY_CLASSES else ()
    return {name: value for name, value in recipe.settings.items() if name not in outer}


def check_overrides(kind: str, overrides: Mapping[str, Any]) -> None:
    if overrides and kind in CLASSES:
        accepted = inspect.signature(CLASSES[kind]).parameters
        if unknown := [name for name in overrides if name not in accepted]:
            raise TypeError(
                f"{unknown[0]}= is not an argument of {CLASSES[kind].__name__}; "
                f"the overrides are {', '.join(accepted)}"
            )
