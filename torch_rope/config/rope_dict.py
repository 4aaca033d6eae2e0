"""Gather one layer's rope settings from wherever a config spells them.

Version 4 of transformers wrote `rope_theta` and `rope_scaling` at the top level. Version 5 writes one dict,
`rope_parameters`, or one such dict per layer type.
"""

from collections.abc import Mapping
from typing import Any

from torch_rope.config.values import Values, brief

_WHICH_LAYERS = "does not say which layers it is for; give rope_parameters one entry per layer type"


def gather_rope(values: Values, label: str) -> Values | None:
    """The rope dict of the layers called `label`, with its gaps filled; None if they do not rotate."""
    given = [rope for rope in map(values.mapping, ("rope_parameters", "rope_scaling")) if rope]
    flat = [rope for rope in given if not _is_by_layer(rope, label)]
    by_layer = [rope for rope in given if _is_by_layer(rope, label)]
    for rope in map(Values, by_layer):
        if rope.has("factor"):
            raise rope.refusal("factor", _WHICH_LAYERS)
    if by_layer or "rope_by_layer" in values.family:
        return _layer_rope(values, label, by_layer[-1] if by_layer else {}, flat[-1] if flat else {})
    # `rope_scaling` replaces `rope_parameters`, but a theta that is stated nowhere else is still meant.
    stated = {key: flat[0][key] for key in ("rope_theta", "partial_rotary_factor") if flat and key in flat[0]}
    stated |= _top_level(values, "rope_theta") | _stated(flat[-1] if flat else {})
    if values.has("original_max_position_embeddings"):
        stated["original_max_position_embeddings"] = values.get("original_max_position_embeddings")
    defaults = {"rope_theta": 10_000.0, **values.defaults, **({} if flat else values.family.get("rope", {}))}
    if values.is_null("rope_theta") or any(Values(rope).is_null("rope_theta") for rope in flat):
        del defaults["rope_theta"]  # an explicit null is a lost value, not a request for the default
    return Values(stated, {"defaults": defaults})


def _layer_rope(
    values: Values, label: str, by_layer: Mapping[str, Any], flat: Mapping[str, Any]
) -> Values | None:
    family = values.family
    usual = family.get("rope_by_layer", {})
    theta_key = family.get("theta_keys", {}).get(label)
    entry = Values(by_layer).mapping(label)
    if not entry and not theta_key:
        if (by_layer or usual).get(label, {}) is None:
            return None
        if by_layer or label not in usual:
            known = brief(list(by_layer or usual))
            raise ValueError(
                f"rope_parameters has no entry for the {brief(label)} layers, only {known}; add one"
            )
        for key, value in _top_level(values, "rope_theta").items():
            if value != usual[label].get(key, 1):
                raise values.refusal(key, _WHICH_LAYERS)
    if flat and "scaled_layers" not in family:
        key = "rope_scaling" if values.mapping("rope_scaling") is flat else "rope_parameters"
        raise values.refusal(key, _WHICH_LAYERS)
    stated = _top_level(values, theta_key or "rope_theta") | _stated(entry)
    if label in family.get("scaled_layers", ()):
        stated |= _stated(flat)
    # Families with their own theta keys fill the gaps in a file's entry; the others take it as it is.
    fills_gaps = theta_key or not entry
    return Values(stated, {"defaults": (fills_gaps and usual.get(label)) or {}})


def _is_by_layer(rope: Mapping[str, Any], label: str) -> bool:
    return label in rope or any(isinstance(entry, Mapping) for entry in rope.values())


def _top_level(values: Values, theta_key: str) -> dict[str, Any]:
    keys = {"rope_theta": theta_key, "partial_rotary_factor": "partial_rotary_factor"}
    return {name: values.get(key) for name, key in keys.items() if values.has(key)}


def _stated(rope: Mapping[str, Any]) -> dict[str, Any]:
    """Without the nulls that would hide a value from elsewhere, and with `type` under its newer name."""
    stated = {key: value for key, value in rope.items() if value is not None or key == "factor"}
    if "type" in stated:
        stated.setdefault("rope_type", stated.pop("type"))
    return stated
