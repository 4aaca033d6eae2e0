"""From a source to a description, and from there to an encoding."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch_rope.config.additive import ADDITIVE_READERS
from torch_rope.config.config_rules import CONFIG_RULES
from torch_rope.config.description import Description, Layer, Recipe
from torch_rope.config.draft import Draft
from torch_rope.config.families import language_model
from torch_rope.config.layer_rules import LAYER_RULES
from torch_rope.config.layers import FULL, LayerPlan, layer_types, plan_layers
from torch_rope.config.rope_dict import gather_rope
from torch_rope.config.rotary import rotary_recipe
from torch_rope.config.source import Source, read_source
from torch_rope.config.values import Values, brief
from torch_rope.encodings import (
    ALiBi,
    LearnedEmbedding,
    PositionEncoding,
    RotaryEmbedding,
    SinusoidalEmbedding,
    T5Bias,
)

_CLASSES: dict[str, type[PositionEncoding]] = {
    "rotary": RotaryEmbedding,
    "learned": LearnedEmbedding,
    "sinusoidal": SinusoidalEmbedding,
    "alibi": ALiBi,
    "relative_bias": T5Bias,
}


def from_config(
    source: Source, *, layer: int | str | None = None, stack: str = "encoder", **overrides: Any
) -> PositionEncoding | None:
    """The encoding that a model was trained with, or None if it uses no positions.

    `source` is a dict, a transformers config, a file, a folder, a preset's name or a Hub id. `layer` is an
    index or a layer type, and is required if the layers differ. `stack` picks the side of an
    encoder-decoder model. `overrides` are arguments of the encoding's constructor, and beat the config.

    >>> from_config("qwen3-8b").theta
    1000000.0
    >>> from_config("gemma-3-4b", layer="sliding_attention").theta
    10000.0
    """
    return build(describe(source, stack=stack, **overrides).recipe(layer))


def rotary_from_config(
    source: Source, *, layer: int | str | None = None, **overrides: Any
) -> RotaryEmbedding:
    """Like `from_config`, but anything other than a rotary encoding is refused."""
    description = describe(source, **overrides)
    recipe = description.recipe(layer)
    if description.kind != "rotary":
        raise ValueError(
            f"the position encoding of this {description.model_type!r} config is {description.kind!r}, "
            "not rotary; torch_rope.from_config loads every kind"
        )
    if recipe is None:
        raise ValueError(
            f"layer={layer!r} does not rotate; torch_rope.from_config gives None for such layers"
        )
    return RotaryEmbedding(**recipe.settings)


def describe(source: Source, *, stack: str = "encoder", **overrides: Any) -> Description:
    """What a config means, layer by layer, without building anything.

    >>> recipe = describe("gemma-3-4b").recipe(layer=5)
    >>> recipe.settings["scaling"], recipe.origins["scaling"], recipe.origins["interleaved"]
    (Linear(factor=8.0), 'file', 'family')
    """
    return describe_values(read_values(source, stack), overrides)


def build(recipe: Recipe | None) -> PositionEncoding | None:
    return None if recipe is None else _CLASSES[recipe.kind](**recipe.settings)


def read_values(source: Source, stack: str = "encoder") -> Values:
    """The language model's values, in the common spelling."""
    values = language_model(read_source(source), stack)
    for name in values.family.get("rules", ()):
        if name in CONFIG_RULES:
            CONFIG_RULES[name](values)
    return values


def describe_values(values: Values, overrides: Mapping[str, Any]) -> Description:
    kind = values.family.get("kind", "rotary")
    _check_answerable(values, kind, overrides)
    depth = None
    if kind == "rotary":
        types = layer_types(values)
        depth = len(types) if types else None
        layers = _rotary_layers(values, types or [FULL], overrides)
    elif kind == "none":
        layers = [Layer(FULL, FULL, None)]
    else:
        ADDITIVE_READERS[kind](values, draft := Draft(kind, overrides))
        layers = [Layer(FULL, FULL, draft.finish())]

    recipes = [layer.recipe for layer in layers if layer.recipe]
    known = recipes and values.get("max_position_embeddings") is not None
    max_length = values.integer("max_position_embeddings") if known else None
    if kind == "learned":
        max_length = recipes[0].settings["max_positions"]
    originals = (getattr(recipe.settings.get("scaling"), "original_length", None) for recipe in recipes)
    trained_length = next(filter(None, originals), max_length)
    return Description(
        values.model_type, kind if recipes else "none", depth, max_length, trained_length, tuple(layers)
    )


def _check_answerable(values: Values, kind: str, overrides: Mapping[str, Any]) -> None:
    if overrides and kind in _CLASSES:
        accepted = inspect.signature(_CLASSES[kind]).parameters
        if unknown := [name for name in overrides if name not in accepted]:
            raise TypeError(
                f"{unknown[0]}= is not an argument of {_CLASSES[kind].__name__}; "
                f"the overrides are {', '.join(accepted)}"
            )
    for name, reason in values.family.get("needs", {}).items():
        if name not in overrides:
            raise ValueError(f"cannot read model_type={brief(values.model_type)}: {reason}; pass {name}=")
    for key in values.family.get("unsupported", ()):
        if values.get(key):
            raise values.refusal(
                key, "changes the rotation in a way that is not supported; build it yourself"
            )


def _rotary_layers(values: Values, types: list[str], overrides: Mapping[str, Any]) -> list[Layer]:
    plans = plan_layers(values, types)
    for name in values.family.get("rules", ()):
        if name in LAYER_RULES:
            LAYER_RULES[name](values, plans)
    # Models have dozens of layers and two or three different ones.
    distinct = {repr(plan): plan for plan in plans}
    layers = {key: _rotary_layer(values, plan, overrides) for key, plan in distinct.items()}
    return [layers[repr(plan)] for plan in plans]


def _rotary_layer(values: Values, plan: LayerPlan, overrides: Mapping[str, Any]) -> Layer:
    label = values.family.get("rope_labels", {}).get(plan.type, plan.type)
    values = values.changed(plan.changes)
    rope = gather_rope(values, label) if plan.rotates else None
    recipe = rotary_recipe(values, rope.changed(plan.rope_changes), overrides) if rope else None
    return Layer(plan.type, label, recipe)
