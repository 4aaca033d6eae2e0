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
)

CLASSES: dict[str, type[PositionEncoding]] = {
    "rotary": RotaryEmbedding,
    "learned": LearnedEmbedding,
    "learned_grid": LearnedGridEmbedding,
    "sinusoidal": SinusoidalEmbedding,
    "alibi": ALiBi,
    "relative_bias": T5Bias,
}


def build(recipe: Recipe) -> PositionEncoding:
    if recipe.kind == "rectified":
        rope = RotaryEmbedding(**rotary_settings(recipe))
        return Rectified(rope, recipe.settings["window"], start=recipe.settings["start"])
    return CLASSES[recipe.kind](**recipe.settings)


def rotary_settings(recipe: Recipe) -> dict[str, Any]:
    """The arguments of the `RotaryEmbedding` in a rotary or rectified recipe."""
    return {name: value for name, value in recipe.settings.items() if name not in ("window", "start")}


def check_overrides(kind: str, overrides: Mapping[str, Any]) -> None:
    if overrides and kind in CLASSES:
        accepted = inspect.signature(CLASSES[kind]).parameters
        if unknown := [name for name in overrides if name not in accepted]:
            raise TypeError(
                f"{unknown[0]}= is not an argument of {CLASSES[kind].__name__}; "
                f"the overrides are {', '.join(accepted)}"
            )
