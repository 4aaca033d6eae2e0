"""Keys that bear on positions, and that neither a family's rules nor the common readers use.

A file may come with its own code under a known `model_type`, so this holds for every family. Such a key
is a refusal, unless it only repeats what was worked out without it.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch_rope.config.description import Recipe
from torch_rope.config.values import BUILD_IT, Values, brief, is_number

ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor")
ROTARY_WORDS = re.compile("(?<!p)rope|rotary")

_POSITION = "pos(ition(al|s)?)?"
_BEARS_ON_POSITIONS = re.compile(
    f"{ROTARY_WORDS.pattern}|alibi|yarn|xpos|theta|sinusoid|(^|_)(nope|ntk|rel_pos|relative_(att|pos|bias))"
    f"|(^|_){_POSITION}_(emb|enc|bias|interp|scal|offset|type)"
)
# Lengths, other parts of the model, and what old releases of transformers wrote and never read back.
_BESIDE_THE_POINT = re.compile(
    r"(original_)?max_\w*pos\w*|(vision|visual|vit|image|img|video|audio|mm|index|indexer)_\w+"
    "|extra_pos_embeddings|static_position_embeddings|offset_alibi"
)
_NAMES_THE_KIND = re.compile(rf"{_POSITION}_(emb|enc)[a-z]*(_type)?|{_POSITION}_type")
_KIND_NAMES = {
    "rotary": ("rope", "rotary"),
    "learned": ("absolute", "learned"),
    "sinusoidal": ("absolute", "sinusoidal"),
    "alibi": ("alibi",),
    "none": ("nope", "none"),
}
_SWITCHES = {
    "rotary": rf"(use_|apply_|enable_)?(rope|rotary)(_{_POSITION})?(_emb[a-z]*)?",
    "learned": rf"(use_)?(learned_|absolute_)?{_POSITION}_(emb|enc)[a-z]*",
    "alibi": "(use_)?alibi",
}
# Keys whose name says which argument of RotaryEmbedding they are about.
_ROPE = "(rope|rotary)_(emb_|embedding_)?"
_ARGUMENTS = {
    "interleaved": f"{_ROPE}(interleaved?|traditional)",
    "theta": f"({_ROPE})?theta|{_ROPE}(base|freq_base|base_freq(uency)?)",
    "rotary_dim": f"{_ROPE}(dim|pct|percent(age)?|fraction)",
    "scaling": rf"{_ROPE}(position_)?(ratio|factor|scale|(scale|scaling)_factor)|yarn\w*|use_dynamic_ntk",
}
_SIZES = {
    "hidden_size": ("dim", "d_model", "n_embd", "n_embed", "embed_dim"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
}
OTHER_SIZE_NAMES = tuple(name for names in _SIZES.values() for name in names)
_OTHER_HEAD_NAMES = ("kv_channels", "attention_head_dim", "head_size", "d_head", "dim_head", "d_kv")


def says_rotary(values: Values) -> bool:
    """Whether a key such as `position_embedding_type` names the rotary kind."""
    return any(_names_kind(str(key), value, "rotary") for key, value in values.stated.items())


def check_unread(values: Values, kind: str) -> None:
    """Refuse what no override settles. This comes first, so that none is advised for the wrong kind."""
    against = {key: value for key, value in _unread(values, kind) if _speaks_against(kind, key, value)}
    if against:
        raise ValueError(f"{_not_read(values, against)}; {BUILD_IT}")
    widths = ["partial_rotary_factor", *(["qk_rope_head_dim"] if values.family.get("latent") else [])]
    for key, value in values.stated.items():
        if kind == "rotary" and value == 0 and (key in widths or _argument(str(key)) == "rotary_dim"):
            raise ValueError(
                f"{key}=0 leaves nothing to rotate, so the model has another encoding; {BUILD_IT}"
            )


def _speaks_against(kind: str, key: str, value: Any) -> bool:
    if kind == "rotary" and _argument(key):
        return False  # for `check_agreement`
    if re.fullmatch(_SWITCHES.get(kind, ""), key.lower()) and value in (True, False):
        return not value
    return bool(value) and not _names_kind(key, value, kind)


def check_agreement(values: Values, recipes: list[Recipe], overrides: Mapping[str, Any]) -> None:
    """Refuse an unread key that gives a rotary argument another value, unless the caller chose one."""
    claims = [(_argument(key), key, value) for key, value in _unread(values, "rotary")]
    if values.family.get("unlisted"):
        claims += [("head_dim", key, values.get(key)) for key in _OTHER_HEAD_NAMES if values.has(key)]
    for name, key, value in claims:
        if (
            name
            and name not in overrides
            and not all(_agrees(name, value, each.settings) for each in recipes)
        ):
            raise ValueError(
                f"{_not_read(values, {key: value})}; see what the model's code does, and pass {name}="
            )
    if "head_dim" not in overrides:
        _check_sizes(values)
    _check_outer(values, recipes, overrides)


def _check_sizes(values: Values) -> None:
    """A family's default size must not stand in for one that the file gives under another name."""
    for size, names in _SIZES.items():
        for key in names:
            if (
                key not in values.read
                and values.has(key)
                and not values.has(size, "head_dim", "qk_rope_head_dim")
            ):
                raise ValueError(
                    f"{key}={brief(values.get(key))} is not read for model_type={brief(values.model_type)}, "
                    f"whose name for it is {size}, so the file is for other code; {BUILD_IT}"
                )


def _check_outer(values: Values, recipes: list[Recipe], overrides: Mapping[str, Any]) -> None:
    """Versions of transformers differ on whether a composite's own rope keys reach its language model."""
    outer = Values(values.outer)
    scaling = outer.rope_dict().stated
    thetas = [each.settings["theta"] for each in recipes]
    factors = [getattr(each.settings["scaling"], "factor", 1) for each in recipes]
    for name, key, value, used in (
        ("theta", "rope_theta", outer.get("rope_theta"), thetas),
        ("scaling", "the scaling factor", scaling.get("factor"), factors),
    ):
        if is_number(value) and value not in used and name not in overrides:
            raise ValueError(
                f"the top level gives {key}={brief(value)}, and the language model's own config does not; "
                f"make the two agree, or pass {name}="
            )


def _unread(values: Values, kind: str) -> Iterator[tuple[str, Any]]:
    family = values.family
    # The defaults are fields of the family's own config class, so it is known what they do.
    known = [*values.defaults.keys() - {"position_embedding_type"}, *family.get("ignores", ())]
    known += ["alibi_bias_max"] if kind == "alibi" else []
    if kind in ("rotary", "none"):
        known += [*ROPE_KEYS, *family.get("theta_keys", {}).values(), family.get("pairing_key", "")]
        known += ["rotary_dim"] if family.get("reads_rotary_dim") else []
        known += ["qk_rope_head_dim", "qk_nope_head_dim"] if family.get("latent") or kind == "none" else []
    read = values.read.union(known, *map(values.names, known))
    for key, value in values.stated.items():
        name = str(key).lower()
        bears = _BEARS_ON_POSITIONS.search(name) and not _BESIDE_THE_POINT.fullmatch(name)
        if bears and value is not None and key not in read:
            yield str(key), value


def _names_kind(key: str, value: Any, kind: str) -> bool:
    return bool(_NAMES_THE_KIND.fullmatch(key.lower())) and str(value).lower() in _KIND_NAMES.get(kind, ())


def _argument(key: str) -> str | None:
    return next((name for name, pattern in _ARGUMENTS.items() if re.fullmatch(pattern, key.lower())), None)


def _agrees(name: str, value: Any, settings: Mapping[str, Any]) -> bool:
    if name == "scaling":
        return not value or (is_number(value) and value == 1)
    if name == "rotary_dim":
        width = settings["rotary_dim"] or settings["head_dim"]
        return value in (width, width / settings["head_dim"])
    return bool(value == settings[name])


def _not_read(values: Values, keys: Mapping[str, Any]) -> str:
    listed = ", ".join(f"{key[:60]}={brief(value)}" for key, value in list(keys.items())[:4])
    reader = f"model_type={brief(values.model_type)}" if values.model_type else "this kind of config"
    return f"{listed} may change the positions, and {reader} has no rule for that"
