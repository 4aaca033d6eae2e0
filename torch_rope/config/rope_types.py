"""transformers' spelling of each scaling rule, read and written."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch_rope.config.values import Values
from torch_rope.scaling import NTK, DynamicNTK, Linear, Llama3, LongRoPE, Proportional, Scaling, YaRN

ORIGINAL_LENGTH, MAX_LENGTH = "original_max_position_embeddings", "max_position_embeddings"
PARTIAL = "partial_rotary_factor"
# The keys that transformers 4 keeps at the top level, and GPT-NeoX's names for them.
NEOX_NAMES = {"rope_theta": "rotary_emb_base", PARTIAL: "rotary_pct"}
# A rule's other arguments have the same names in a rope dict.
_RENAMED = {"original_length": ORIGINAL_LENGTH, "fraction": PARTIAL}
_RULE_KEYS = (
    *("factor", "attention_factor", "beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"),
    *("short_factor", "long_factor", "short_mscale", "long_mscale"),
)
_LLAMA_3_KEYS = ("low_freq_factor", "high_freq_factor")


def rope_type(rope: Values, values: Values) -> str:
    name = rope.get("rope_type", "default")
    if not isinstance(name, str):
        return ""
    plain = "axial" if "grid" in values.family else "mrope"
    return {plain: "default", **values.family.get("rope_type_names", {})}.get(name, name)


def read_scaling(rope: Values, values: Values) -> Scaling | None:
    name = rope_type(rope, values)
    if name not in _ROPE_TYPES:
        raise rope.refusal(
            "rope_type",
            f"is not a known scaling rule ({', '.join(_ROPE_TYPES)}), so only the model's code defines it",
        )
    if name == "default" and rope.has("factor") and not rope.has("rope_type"):
        raise rope.refusal("factor", "has no rope_type to say how it scales")
    if name not in ("default", "yarn") and values.family.get("scales_softmax") and rope.get("mscale_all_dim"):
        raise rope.refusal("mscale_all_dim", f"scales the softmax, which only 'yarn' can, not {name!r}")
    if name == "default" and rope.has("rope_type"):
        rope.accept(*_RULE_KEYS)  # a rule that was switched off leaves its keys behind
    rope.accept(*_LLAMA_3_KEYS)  # and so does Llama 3's, when another replaces it
    return _ROPE_TYPES[name][1](rope, values)


def write_scaling(rule: Scaling | None, theta: float, rotary_dim: int) -> dict[str, Any]:
    """A rule as config keys: `rope_parameters`, and the lengths that transformers reads at the top level.

    >>> write_scaling(Linear(2.0), 1e4, 64)
    {'rope_parameters': {'rope_type': 'linear', 'rope_theta': 10000.0, 'factor': 2.0}}
    """
    if type(rule) is NTK:  # it has no rope_type, and needs none
        return write_scaling(None, theta * rule.factor ** (rotary_dim / max(rotary_dim - 2, 1)), rotary_dim)
    name = next((name for name, (kind, _) in _ROPE_TYPES.items() if type(rule) is kind), None)
    if name is None:
        raise ValueError(
            f"scaling={rule!r} has no rope_type in transformers; use a rule from torch_rope.scaling"
        )
    rope: dict[str, Any] = {"rope_type": name, "rope_theta": theta}
    for argument, value in vars(rule).items() if rule else ():
        if value is not None and argument != "scale_softmax":  # the family decides that
            whole = isinstance(value, bool) or argument == "original_length"
            plain = list(value) if isinstance(value, tuple) else value if whole else float(value)
            rope[_RENAMED.get(argument, argument)] = plain
    lengths = {}
    if isinstance(rule, DynamicNTK):
        lengths[MAX_LENGTH] = rope.pop(ORIGINAL_LENGTH)
    elif isinstance(rule, YaRN) and rule.mscale_all_dim and not rule.scale_softmax:
        # DeepSeek's code would scale the softmax by these keys.
        rope = {key: rope[key] for key in rope if "mscale" not in key}
        rope["attention_factor"] = rule.table_factor()
    elif isinstance(rule, LongRoPE):  # transformers 4 works the factor out from two lengths
        longest = rule.original_length * rule.factor
        lengths = {ORIGINAL_LENGTH: rule.original_length, MAX_LENGTH: round(longest)}
        if longest % 1:
            rope["attention_factor"] = rule.table_factor()
    return {"rope_parameters": rope, **lengths}


def without_scaling(rope: Mapping[str, Any]) -> dict[str, Any]:
    """A rope dict without its rule's arguments. `mscale_all_dim` stays, since the softmax may read it too."""
    arguments = {*_RULE_KEYS, *_LLAMA_3_KEYS, ORIGINAL_LENGTH, "type", "alpha"} - {"mscale_all_dim"}
    return {key: value for key, value in rope.items() if key not in arguments}


def write_fraction(rotary_dim: int, head_dim: int) -> float:
    """`partial_rotary_factor`. transformers rounds the product down, so the quotient must not fall short."""
    fraction = rotary_dim / head_dim
    return fraction if int(head_dim * fraction) == rotary_dim else math.nextafter(fraction, 1)


def legacy_keys(rope: Mapping[str, Any]) -> dict[str, Any]:
    """`rope_parameters` as transformers 4 spells them."""
    rule = dict(rope)
    keys = {name: rule.pop(name) for name in NEOX_NAMES if name in rule}
    is_plain = rule.keys() <= {"rope_type", "type"} and rule.get("rope_type", rule.get("type")) in (
        None,
        "default",
    )
    return keys | {"rope_scaling": None if is_plain else rule}


def _original_length(rope: Values, values: Values) -> int:
    if rope.get(ORIGINAL_LENGTH) is None:
        return values.integer(MAX_LENGTH)
    return rope.integer(ORIGINAL_LENGTH)


def _factor_or_ratio(rope: Values, values: Values) -> float:
    if rope.get("factor") is None:
        return values.integer(MAX_LENGTH) / _original_length(rope, values)
    return rope.number("factor")


def _dynamic(rope: Values, values: Values) -> Scaling:
    if values.family.get("static_alpha") and rope.optional_number("alpha"):
        rope.accept(*_RULE_KEYS)  # Hunyuan's files list YaRN's keys too
        return NTK(rope.number("alpha"))
    return DynamicNTK(rope.number("factor"), values.integer(MAX_LENGTH))


def _yarn(rope: Values, values: Values) -> Scaling:
    return YaRN(
        _factor_or_ratio(rope, values) if rope.is_null("factor") else rope.number("factor"),
        _original_length(rope, values),
        beta_fast=rope.optional_number("beta_fast") or 32.0,
        beta_slow=rope.optional_number("beta_slow") or 1.0,
        truncate=rope.flag("truncate", True),
        attention_factor=_attention_factor(rope),
        mscale=rope.optional_number("mscale"),
        mscale_all_dim=rope.optional_number("mscale_all_dim"),
        scale_softmax=bool(values.family.get("scales_softmax")),
    )


def _llama3(rope: Values, values: Values) -> Scaling:
    return Llama3(
        rope.number("factor"),
        _original_length(rope, values),
        low_freq_factor=rope.number("low_freq_factor"),
        high_freq_factor=rope.number("high_freq_factor"),
    )


def _longrope(rope: Values, values: Values) -> Scaling:
    for key in ("short_factor", "long_factor"):
        if not rope.items(key):
            raise rope.refusal(key, "must have one value per pair")
    return LongRoPE(
        rope.items("short_factor"),
        rope.items("long_factor"),
        _original_length(rope, values),
        factor=_factor_or_ratio(rope, values),
        attention_factor=_attention_factor(rope),
    )


def _attention_factor(rope: Values) -> float | None:
    if rope.has("short_mscale", "long_mscale"):  # Phi-3.5-MoE's names
        if rope.number("short_mscale") != rope.number("long_mscale"):
            raise rope.refusal("long_mscale", "must equal short_mscale: the factor cannot follow the length")
        return rope.number("short_mscale")
    return None if rope.get("attention_factor") is None else rope.number("attention_factor")


# Each rope_type's rule, and the function that reads it.
_ROPE_TYPES: dict[str, tuple[type, Callable[[Values, Values], Scaling | None]]] = {
    "default": (type(None), lambda rope, values: None),
    "linear": (Linear, lambda rope, values: Linear(rope.number("factor"))),
    "dynamic": (DynamicNTK, _dynamic),
    "yarn": (YaRN, _yarn),
    "llama3": (Llama3, _llama3),
    "longrope": (LongRoPE, _longrope),
    "proportional": (
        Proportional,
        lambda rope, values: Proportional(rope.number(PARTIAL, 1.0), rope.number("factor", 1.0)),
    ),
}
