"""From a rope dict's `rope_type` to a scaling rule."""

from collections.abc import Callable

from torch_rope.config.values import Values
from torch_rope.scaling import NTK, DynamicNTK, Linear, Llama3, LongRoPE, Proportional, Scaling, YaRN

_RULE_KEYS = (
    *("factor", "attention_factor", "beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"),
    *("short_factor", "long_factor", "short_mscale", "long_mscale"),
)


def rope_type(rope: Values, values: Values) -> str:
    name = rope.get("rope_type", "default")
    if not isinstance(name, str):
        return ""
    return {"mrope": "default", **values.family.get("rope_type_names", {})}.get(name, name)


def read_scaling(rope: Values, values: Values) -> Scaling | None:
    name = rope_type(rope, values)
    if name not in _READERS:
        raise rope.refusal(
            "rope_type",
            f"is not a known scaling rule ({', '.join(_READERS)}), so only the model's code defines it",
        )
    if name == "default" and rope.has("factor") and not rope.has("rope_type"):
        raise rope.refusal("factor", "has no rope_type to say how it scales")
    if name not in ("default", "yarn") and values.family.get("scales_softmax") and rope.get("mscale_all_dim"):
        raise rope.refusal("mscale_all_dim", f"scales the softmax, which only 'yarn' can, not {name!r}")
    if name == "default" and rope.has("rope_type"):
        rope.accept(*_RULE_KEYS)  # a rule that was switched off leaves its keys behind
    rope.accept("low_freq_factor", "high_freq_factor")  # and so does Llama 3's, when another replaces it
    return _READERS[name](rope, values)


def _original_length(rope: Values, values: Values) -> int:
    if rope.get("original_max_position_embeddings") is None:
        return values.integer("max_position_embeddings")
    return rope.integer("original_max_position_embeddings")


def _factor_or_ratio(rope: Values, values: Values) -> float:
    if rope.get("factor") is None:
        return values.integer("max_position_embeddings") / _original_length(rope, values)
    return rope.number("factor")


def _dynamic(rope: Values, values: Values) -> Scaling:
    if values.family.get("static_alpha") and rope.optional_number("alpha"):
        rope.accept(*_RULE_KEYS)  # Hunyuan's files list YaRN's keys too
        return NTK(rope.number("alpha"))
    return DynamicNTK(rope.number("factor"), values.integer("max_position_embeddings"))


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


_READERS: dict[str, Callable[[Values, Values], Scaling | None]] = {
    "default": lambda rope, values: None,
    "linear": lambda rope, values: Linear(rope.number("factor")),
    "dynamic": _dynamic,
    "yarn": _yarn,
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": lambda rope, values: Proportional(
        rope.number("partial_rotary_factor", 1.0), rope.number("factor", 1.0)
    ),
}
