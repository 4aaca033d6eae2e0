"""Say a rotary encoding in the keys of a transformers config."""

import dataclasses
from typing import Any

from torch_rope import scaling
from torch_rope.encodings import RotaryEmbedding
from torch_rope.integrations.hf_compat import rope_parameters, set_rope_parameters

_SCALING_KEYS = {
    *("type", "factor", "original_max_position_embeddings", "attention_factor", "alpha", "truncate"),
    *("beta_fast", "beta_slow", "mscale", "low_freq_factor", "high_freq_factor"),
    *("short_factor", "long_factor", "short_mscale", "long_mscale"),
}


def write_settings(config: Any, encoding: RotaryEmbedding, stock_width: int) -> None:
    """Set the values that should give this encoding in transformers. The caller checks that they do."""
    present = rope_parameters(config)
    rope = {key: value for key, value in present.items() if key not in _SCALING_KEYS}
    rope |= {"rope_type": "default", "rope_theta": encoding.theta}
    if encoding.rotary_dim != stock_width or present["rope_type"] == "proportional":
        rope["partial_rotary_factor"] = encoding.rotary_dim / encoding.head_dim
    rule: Any = encoding.scaling
    values = (
        {key: value for key, value in dataclasses.asdict(rule).items() if value is not None} if rule else {}
    )
    if "original_length" in values:
        values["original_max_position_embeddings"] = values.pop("original_length")
    match rule:
        case scaling.Linear():
            rope |= {"rope_type": "linear", **values}
        case scaling.NTK():
            rope["rope_theta"] *= rule.factor ** (encoding.rotary_dim / max(encoding.rotary_dim - 2, 1))
        case scaling.DynamicNTK():
            rope |= {"rope_type": "dynamic", "factor": rule.factor}
            config.max_position_embeddings = rule.original_length
        case scaling.YaRN():
            # mscale_all_dim would scale the softmax in some families, so the factor is given outright.
            if values.pop("mscale", None) and values.get("mscale_all_dim"):
                values["attention_factor"] = encoding.attention_factor
            rope |= {key: value for key, value in values.items() if key in _SCALING_KEYS} | {
                "rope_type": "yarn"
            }
        case scaling.Llama3():
            rope |= {"rope_type": "llama3", **values}
        case scaling.LongRoPE():
            rope |= {"rope_type": "longrope", **values}
            rope |= {key: list(rope[key]) for key in ("short_factor", "long_factor")}
        case scaling.Proportional():
            rope |= {
                "rope_type": "proportional",
                "factor": rule.factor,
                "partial_rotary_factor": rule.fraction,
            }
    set_rope_parameters(config, rope)
