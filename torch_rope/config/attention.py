"""A model's attention block, for the families that `Attention` reproduces."""

from typing import Any

from torch_rope.attention import Attention, LatentAttention
from torch_rope.config.build import ROTARY_KINDS, build
from torch_rope.config.families import family_table
from torch_rope.config.layers import FULL, SLIDING, has_window
from torch_rope.config.loader import describe_values, read_values
from torch_rope.config.rotary import QUERY_SCALING, head_width
from torch_rope.config.source import Source, Token, read_source
from torch_rope.config.values import Values, brief, is_number

MAX_PROJECTION_VALUES = 2**30
_LATENT_FAMILIES = ("deepseek_v2", "deepseek_v3", "kimi_k2")
_USE_THE_ENCODING = "build the block yourself, with from_config(source) as its encoding"


def attention_from_config(
    source: Source,
    *,
    layer: int | str = 0,
    revision: str | None = None,
    subfolder: str | None = None,
    token: Token = None,
) -> Attention:
    """Build one layer's attention, ready for the checkpoint's weights. This is `Attention.from_config`.

    Args:
        source: As in `from_config`. A family whose attention `Attention` would not reproduce is refused.
        layer: A layer's index or type.
        revision: A branch, tag or commit of the Hub repository.
        subfolder: Where the config lies in the repository or folder.
        token: A Hub access token.

    Returns:
        The block with its rotary encoding. An encoding that is added at the input is left out.

    Examples:
        >>> attention_from_config({"model_type": "qwen3", "hidden_size": 256, "head_dim": 8}).head_dim
        8
    """
    values = read_values(read_source(source, revision, subfolder, token))
    options = values.family.get("attention")
    if not options or (values.model_type and values.family.get("unlisted")):
        known = ", ".join(name for name, family in family_table().items() if "attention" in family)
        raise ValueError(
            f"Attention would not reproduce model_type={brief(values.model_type)}; {_USE_THE_ENCODING}. "
            f"It reproduces {known}"
        )
    rope = values.rope_dict()
    unsupported = [(values, key) for key in (*options.get("unsupported", ()), "per_layer_config")]
    for place, key in [*unsupported, (rope, QUERY_SCALING)]:
        if place.get(key):
            raise place.refusal(key, f"is something that Attention does not do; {_USE_THE_ENCODING}")

    description = describe_values(values, {})
    recipe = description.recipe(layer)
    layer_type = layer if isinstance(layer, str) else description.layer(layer).type
    if description.kind == "alibi":
        raise ValueError(f"Attention would not reproduce this ALiBi model; {_USE_THE_ENCODING}")
    if layer_type not in (FULL, SLIDING):
        raise ValueError(
            f"layer={layer!r} is of type {brief(layer_type)}, which Attention does not reproduce"
        )
    dim, heads, head_dim = (
        values.integer("hidden_size"),
        values.integer("num_attention_heads"),
        head_width(values),
    )
    _check_projection(dim, heads, head_dim)
    windowed = options.get("window") and layer_type == SLIDING and has_window(values)
    return Attention(
        dim,
        heads,
        encoding=build(recipe) if recipe and recipe.kind in ROTARY_KINDS else None,
        num_kv_heads=heads
        if values.is_null("num_key_value_heads")
        else values.integer("num_key_value_heads", heads),
        head_dim=head_dim,
        causal=values.flag("is_causal", True),
        qk_norm=options.get("qk_norm", False),
        norm_eps=values.number("rms_norm_eps", 1e-6),
        sliding_window=values.integer("sliding_window") if windowed else None,
        qkv_bias=_switch(values, options.get("qkv_bias", False)),
        out_bias=_switch(values, options.get("out_bias", False)),
        dropout=_dropout(values, options.get("dropout", "attention_dropout")),
        scale=_scale(values, options),
    )


def latent_attention_from_config(
    source: Source, *, revision: str | None = None, subfolder: str | None = None, token: Token = None
) -> LatentAttention:
    """Build the latent attention of DeepSeek-V2, V3 or Kimi K2. This is `LatentAttention.from_config`.

    Args:
        source: As in `from_config`.
        revision: A branch, tag or commit of the Hub repository.
        subfolder: Where the config lies in the repository or folder.
        token: A Hub access token.

    Returns:
        The block with its rotary encoding, ready for the checkpoint's weights.

    Examples:
        >>> sizes = {"hidden_size": 64, "num_attention_heads": 2, "kv_lora_rank": 8, "q_lora_rank": 8}
        >>> config = {"model_type": "deepseek_v3", "qk_nope_head_dim": 8, "v_head_dim": 8, **sizes}
        >>> latent_attention_from_config(config).encoding.head_dim
        64
    """
    values = read_values(read_source(source, revision, subfolder, token))
    if values.model_type not in _LATENT_FAMILIES or not values.family.get("latent"):
        raise ValueError(
            f"LatentAttention would not reproduce model_type={brief(values.model_type)}; "
            f"{_USE_THE_ENCODING}. It reproduces {', '.join(_LATENT_FAMILIES)}"
        )
    dim, heads, kv_rank, content_dim, value_dim = map(
        values.integer,
        ("hidden_size", "num_attention_heads", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"),
    )
    q_rank, rope_dim = (
        None if values.is_null("q_lora_rank") else values.integer("q_lora_rank"),
        head_width(values),
    )
    _check_projection(max(dim, kv_rank, q_rank or 0), heads, content_dim + max(rope_dim, value_dim))
    recipe = describe_values(values, {}).recipe()
    return LatentAttention(
        dim,
        heads,
        encoding=None if recipe is None else build(recipe),
        kv_rank=kv_rank,
        q_rank=q_rank,
        content_dim=content_dim,
        rope_dim=rope_dim,
        value_dim=value_dim,
        causal=True,
        bias=values.flag("attention_bias", False),
        dropout=_dropout(values, "attention_dropout"),
    )


def _check_projection(dim: int, heads: int, head_dim: int) -> None:
    if dim * heads * head_dim > MAX_PROJECTION_VALUES:
        raise ValueError(
            f"hidden_size={dim} by {heads} heads of {head_dim} is past the limit of "
            "2**30 weights in a projection"
        )


def _switch(values: Values, option: bool | str) -> bool:
    return values.flag(option) if isinstance(option, str) else option


def _dropout(values: Values, key: str) -> float:
    rate = values.get(key, 0.0)
    if not is_number(rate) or not 0 <= rate < 1:
        raise values.refusal(key, "must be at least 0 and below 1")
    return float(rate)


def _scale(values: Values, options: dict[str, Any]) -> float | None:
    if "scale" in options:
        return values.number(options["scale"])
    return None if _switch(values, options.get("scaled", True)) else 1.0
