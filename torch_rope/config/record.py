"""The `torch_rope` entry that `swap` and `extend_context` leave in a config.

It beats every other key: those describe the model as it was before the change.
"""

import dataclasses
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch

from torch_rope import scaling
from torch_rope.config.build import CLASSES, FAR_KEY_CLASSES, build, check_overrides
from torch_rope.config.description import LayerDescription, Recipe, scaling_to_dict
from torch_rope.config.layers import attention_window
from torch_rope.config.values import Values, brief
from torch_rope.encodings import LearnedGridEmbedding, PositionEncoding, RotaryEmbedding

KEY = "torch_rope"
VERSION = 1
_RULES: dict[str, Any] = {
    name: rule for name in scaling.__all__ if dataclasses.is_dataclass(rule := getattr(scaling, name))
}
_KINDS = {type(None): "none"} | {encoding: kind for kind, encoding in CLASSES.items()}
METHODS = (*FAR_KEY_CLASSES, "yarn", "dynamic", "ntk", "linear")
_LEARNED_NOTE = "the frequencies are learned; these are the initial ones, and the checkpoint has the rest"


def read_record(entry: Any) -> dict[str, Any]:
    """A config's entry without its version; empty for None, which is a model that was never changed."""
    if entry is None:
        return {}
    version = entry.get("version") if isinstance(entry, Mapping) else entry
    if not isinstance(entry, Mapping) or version != VERSION:
        raise ValueError(
            f"the config's {KEY!r} entry has version {brief(version)}, and this release reads version "
            f"{VERSION}; upgrade torch-rope"
        )
    context = Values(Values(entry).mapping("context"))
    if context.stated and context.get("method") not in METHODS:
        raise ValueError(
            f"the config's {KEY!r} entry has method={brief(context.get('method'))}, and this release reads "
            f"{', '.join(METHODS)}; upgrade torch-rope"
        )
    return {key: value for key, value in entry.items() if key != "version" and value is not None}


def record_for(record: Mapping[str, Any], stack: str) -> Mapping[str, Any]:
    """The part about one stack. The rest of a record is about the language model."""
    swaps = Values(record).mapping("stacks")
    is_tower = stack in ("vision", "audio")
    if (entry := swaps.get(stack) or (None if is_tower else swaps.get("text"))) is not None:
        return dict(Values({stack: entry}).mapping(stack)) | {
            key: record[key] for key in record.keys() & {"rope_theta"}
        }
    return {} if is_tower else record


def has_far_keys(record: Mapping[str, Any]) -> bool:
    return record.get("context", {}).get("method") in FAR_KEY_CLASSES


def far_key_settings(context: Mapping[str, Any]) -> dict[str, Any]:
    """From a record's `context`, the arguments of the encoding that wraps each layer's rope."""
    values, wrapper = Values(context), FAR_KEY_CLASSES[context["method"]]
    if context["method"] == "rectified":
        return {"window": values.integer("window"), "start": values.integer("trained_length")}
    settings = {"trained_length": values.integer("trained_length"), **values.mapping("constants")}
    try:
        if missing := [name for name in wrapper._settings if name not in settings]:
            raise ValueError(f"it has no {missing[0]}")
        return settings_of(wrapper(RotaryEmbedding(2), **settings))  # the constructor has the checks
    except (ValueError, TypeError) as error:
        raise ValueError(f"the config's {KEY!r} entry does not describe an extension: {error}") from error


def settings_of(encoding: Any) -> dict[str, Any]:
    """The arguments that build an encoding again."""
    names = (
        ("grid", "dim", "prefix_tokens")
        if isinstance(encoding, LearnedGridEmbedding)
        else getattr(encoding, "_settings", ())
    )
    settings = {name: getattr(encoding, name) for name in names}
    if isinstance(encoding, RotaryEmbedding):
        settings["learnable"] = encoding.learnable
        if encoding._unscaled != RotaryEmbedding(encoding.rotary_dim, encoding.theta)._unscaled:
            settings["frequencies"] = encoding._unscaled
    return settings


def encoding_to_dict(encoding: PositionEncoding | None) -> dict[str, Any]:
    """A record's `encoding`."""
    if type(encoding) not in _KINDS:
        raise TypeError(
            f"encoding is a {type(encoding).__name__}, which a saved config cannot describe; "
            f"pass one of {', '.join(each.__name__ for each in CLASSES.values())}"
        )
    entry: dict[str, Any] = {"kind": _KINDS[type(encoding)]} | settings_of(encoding)
    if rule := entry.get("scaling"):
        if type(rule) not in _RULES.values():
            raise TypeError(
                f"scaling={rule!r} is your own code, which a saved config cannot hold; "
                "build the encoding with frequencies=rope.frequencies() instead"
            )
        entry["scaling"] = scaling_to_dict(rule)
    return with_lists(entry)


def with_lists(value: Any) -> Any:
    """So that a record equals itself after a trip through JSON."""
    if isinstance(value, dict):
        return {key: with_lists(each) for key, each in value.items()}
    return [with_lists(each) for each in value] if isinstance(value, list | tuple) else value


def encoding_from_dict(entry: Any) -> PositionEncoding | None:
    """Build a record's `encoding`."""
    recipe = recipe_from_dict(entry, {})
    return None if recipe is None else build(recipe)


def recipe_from_dict(entry: Any, overrides: Mapping[str, Any]) -> Recipe | None:
    """A record's `encoding`, with the caller's overrides."""
    if entry == {"kind": "none"}:
        return None
    try:
        settings = dict(entry)
        if (kind := settings.pop("kind", None)) not in CLASSES:
            raise ValueError(f"kind={brief(kind)} must be one of {', '.join(_KINDS.values())}")
        if settings.get("scaling") is not None:
            settings["scaling"] = scaling_from_dict(settings["scaling"])
        with torch.device("meta") if "learned" in kind or kind == "relative_bias" else nullcontext():
            build(Recipe(kind, settings, {}))  # the constructor has the checks
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"the config's {KEY!r} entry does not describe an encoding: {error}") from error
    check_overrides(kind, overrides)
    if "theta" in overrides and settings.get("frequencies") and "frequencies" not in overrides:
        raise ValueError(
            f"theta={brief(overrides['theta'])} has no effect: the config's {KEY!r} entry lists the "
            "frequencies; pass frequencies="
        )
    origins = dict.fromkeys(settings, "record") | dict.fromkeys(overrides, "override")
    notes = (_LEARNED_NOTE,) if settings.get("learnable") else ()
    return Recipe(kind, {**settings, **overrides}, origins, notes)


def scaling_from_dict(entry: Any) -> scaling.Scaling:
    """A rule from its name and arguments.

    >>> scaling_from_dict({"rule": "Linear", "factor": 2.0})
    Linear(factor=2.0)
    """
    name = entry.get("rule") if isinstance(entry, Mapping) else None
    if not isinstance(name, str) or name not in _RULES:
        raise ValueError(f"scaling={brief(entry)} must have a 'rule' that is one of {', '.join(_RULES)}")
    rule: scaling.Scaling = _RULES[name](**{key: value for key, value in entry.items() if key != "rule"})
    return rule


def reveal_theta(values: Values) -> None:
    """Put the number back wherever the saved file has text in its place, to stop other loaders."""
    if "rope_theta" not in values.record:
        return
    theta = {"rope_theta": values.record["rope_theta"]}
    values.stated |= dict.fromkeys(values.names("rope_theta"), theta["rope_theta"])
    for key in ("rope_parameters", "rope_scaling"):
        if "rope_theta" in values.mapping(key):
            values.stated[key] = {**values.mapping(key), **theta}


def extended_layer(layer: LayerDescription, values: Values) -> LayerDescription:
    """The layer as `extend_context` left it. One that looks no further than the trained length is as it was."""
    context = values.record["context"]
    wrapping, reach = far_key_settings(context), attention_window(values, layer.type)
    if layer.recipe is None or (reach and reach[0] <= context["trained_length"]):
        return layer
    # On text, all position axes are one.
    settings = {name: value for name, value in layer.recipe.settings.items() if name != "axes"}
    origins = layer.recipe.origins | dict.fromkeys(wrapping, "record")
    recipe = Recipe(context["method"], settings | wrapping, origins, layer.recipe.notes)
    return dataclasses.replace(layer, recipe=recipe)
