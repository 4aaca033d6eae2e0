"""The record of a change, kept in the model's config so that `save_pretrained` writes it."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from torch_rope import scaling as rules
from torch_rope.encodings import PositionEncoding, RotaryEmbedding, SinusoidalEmbedding
from torch_rope.integrations.hf_compat import add_legacy_keys, rope_parameters, set_rope_parameters

KEY = "torch_rope"
VERSION = 1
NOTICE = "see the torch_rope entry, and load this model with torch_rope.load_pretrained"
# It names the file of the weights. Every `from_pretrained` stops at another value and quotes it, while the
# config and the tokenizer beside it still load.
WEIGHTS_KEY = "transformers_weights"
_CLASSES: dict[str, Any] = {"rotary": RotaryEmbedding, "sinusoidal": SinusoidalEmbedding}
_RULES: dict[str, Any] = {
    name: rule for name in rules.__all__ if dataclasses.is_dataclass(rule := getattr(rules, name))
}


def read(config: Any) -> dict[str, Any]:
    """The record without its version; empty for a model that was never changed."""
    record = getattr(config, KEY, None)
    return {} if record is None else checked(record)


def checked(record: Any) -> dict[str, Any]:
    if not isinstance(record, dict) or record.get("version") != VERSION:
        version = record.get("version") if isinstance(record, dict) else record
        raise ValueError(
            f"the config's {KEY!r} entry has version {version!r}, and this release reads version {VERSION}; "
            "upgrade torch-rope"
        )
    return {key: value for key, value in record.items() if key != "version"}


def write(config: Any, record: dict[str, Any]) -> None:
    if record:
        setattr(config, KEY, {"version": VERSION, **record})
    else:
        vars(config).pop(KEY, None)


def is_rectified(record: dict[str, Any]) -> bool:
    return bool(record.get("context", {}).get("method") == "rectified")


def needs_our_loader(record: dict[str, Any]) -> bool:
    return "encoding" in record or is_rectified(record)


def hide_theta(config: Any) -> None:
    """Make other libraries fail on a rotary model that they would compute wrongly."""
    if "rope_theta" in read(config):
        _set_theta(config.get_text_config(), NOTICE)


def reveal_theta(config: Any) -> None:
    if "rope_theta" in (record := read(config)):
        _set_theta(config.get_text_config(), record["rope_theta"])


def _set_theta(config: Any, theta: float | str) -> None:
    set_rope_parameters(config, rope_parameters(config) | {"rope_theta": theta})


def without_notices(entries: dict[str, Any], record: dict[str, Any]) -> dict[str, Any]:
    """The entries of a config file, with what stops other loaders undone."""

    def restored(value: Any) -> Any:
        if isinstance(value, dict):
            return without_notices(value, record)
        return record["rope_theta"] if value == NOTICE else value

    return {key: restored(value) for key, value in entries.items() if (key, value) != (WEIGHTS_KEY, NOTICE)}


class SavesForAnyLoader:
    """Goes ahead of a config class, so that any version of transformers reads its file rightly or fails."""

    def to_json_file(self: Any, json_file_path: Any, *args: Any, **kwargs: Any) -> None:
        super().to_json_file(json_file_path, *args, **kwargs)  # type: ignore[misc]
        entries = json.loads(Path(json_file_path).read_bytes())
        add_legacy_keys(entries, self.get_text_config())
        if entries.get(WEIGHTS_KEY) == NOTICE:
            del entries[WEIGHTS_KEY]
        if needs_our_loader(read(self)):
            entries[WEIGHTS_KEY] = NOTICE
        Path(json_file_path).write_text(json.dumps(entries, indent=2, sort_keys=True) + "\n", "utf-8")


def position_settings(config: Any) -> dict[str, Any]:
    """All that a change sets in a config, the same under every version of transformers."""
    text, record = config.get_text_config(), read(config)
    rope = {key: value for key, value in rope_parameters(text).items() if key != "type"}
    if "rope_theta" in rope:
        rope = (
            {"partial_rotary_factor": 1.0}
            | rope
            | {"rope_theta": record.get("rope_theta", rope["rope_theta"])}
        )
    sizes = {key: getattr(text, key, None) for key in ("max_position_embeddings", "image_size")}
    return _with_lists(record | sizes | {"rope_parameters": rope})


def settings_of(encoding: Any) -> dict[str, Any]:
    """The arguments that build a rotary or sinusoidal encoding again."""
    settings = {name: getattr(encoding, name) for name in encoding._settings}
    if isinstance(encoding, RotaryEmbedding):
        settings["learnable"] = encoding.learned_frequencies is not None
        if encoding._unscaled != RotaryEmbedding(encoding.rotary_dim, encoding.theta)._unscaled:
            settings["frequencies"] = encoding._unscaled
    return settings


def to_plain(encoding: PositionEncoding) -> dict[str, Any]:
    """An encoding as JSON holds it."""
    kind = next((kind for kind, known in _CLASSES.items() if type(encoding) is known), None)
    if kind is None:
        raise TypeError(
            f"encoding is a {type(encoding).__name__}, which a saved config cannot describe; "
            "pass a RotaryEmbedding, a SinusoidalEmbedding or a learned table"
        )
    plain = {"kind": kind} | settings_of(encoding)
    if kind == "rotary":
        plain["scaling"] = _plain_rule(encoding.scaling)
    return _with_lists(plain)


def from_plain(plain: Any) -> PositionEncoding:
    try:
        settings = dict(plain)
        kind, rule = settings.pop("kind"), settings.pop("scaling", None)
        if rule is not None:
            settings["scaling"] = _RULES[rule["rule"]](**{key: rule[key] for key in rule if key != "rule"})
        return _CLASSES[kind](**settings)
    except (KeyError, TypeError) as error:
        raise ValueError(f"the config's {KEY!r} entry does not describe an encoding: {error!r}") from error


def _plain_rule(rule: Any) -> dict[str, Any] | None:
    if rule is None:
        return None
    if _RULES.get(type(rule).__name__) is not type(rule):
        raise TypeError(
            f"scaling={rule!r} is your own code, which a saved config cannot hold; "
            "build the encoding with frequencies=rope.frequencies() instead"
        )
    return {"rule": type(rule).__name__, **dataclasses.asdict(rule)}


def _with_lists(value: Any) -> Any:
    """So that a record equals itself after a trip through JSON."""
    if isinstance(value, dict):
        return {key: _with_lists(each) for key, each in value.items()}
    return [_with_lists(each) for each in value] if isinstance(value, list | tuple) else value
