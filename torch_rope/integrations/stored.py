"""The record of a change, kept in the model's config so that `save_pretrained` writes it."""

import copy
import json
from pathlib import Path
from typing import Any

from torch_rope.config.record import KEY, VERSION, has_far_keys, read_record, with_lists
from torch_rope.config.rope_types import PARTIAL
from torch_rope.integrations.hf_compat import add_legacy_keys, rope_parameters, set_rope_parameters

NOTICE = "see the torch_rope entry, and load this model with torch_rope.load_pretrained"
# It names the file of the weights. Every `from_pretrained` stops at another value and quotes it, while the
# config and the tokenizer beside it still load.
WEIGHTS_KEY = "transformers_weights"


def read(config: Any) -> dict[str, Any]:
    """The record without its version; empty for a model that was never changed."""
    return read_record(getattr(config, KEY, None))


def write(config: Any, record: dict[str, Any]) -> None:
    if record:
        setattr(config, KEY, {"version": VERSION, **record})
    else:
        vars(config).pop(KEY, None)


def needs_our_loader(record: dict[str, Any]) -> bool:
    return "encoding" in record or "stacks" in record or has_far_keys(record)


def swaps_in(record: dict[str, Any]) -> dict[str | None, Any]:
    """By the role of a stack, what replaced its encoding. None stands for a model's only stack."""
    return {None: record} if "bias_tables" in record else dict(record.get("stacks", {}))


def write_swaps(config: Any, swaps: dict[str, Any], num_stacks: int, stops_rotation: bool) -> None:
    """They replace the record of any earlier change, unless that is of another stack."""
    reveal_theta(config)
    record = {} if stops_rotation or "bias_tables" in read(config) else read(config)
    record.pop("stacks", None)
    if not needs_our_loader(record):
        record.pop("rope_theta", None)
    if swaps:
        record = next(iter(swaps.values())) if num_stacks == 1 else record | {"stacks": swaps}
    theta = rope_parameters(config.get_text_config()).get("rope_theta")
    write(config, record | ({"rope_theta": theta} if stops_rotation and theta else {}))


def hide_theta(config: Any) -> None:
    """Make other libraries fail on a rotary model that they would compute wrongly.

    A swapped stack runs its stock rotary module, which may read the number, so there only the file hides it.
    """
    if "rope_theta" in (record := read(config)) and not swaps_in(record):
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
        if "rope_theta" in read(self):
            self = copy.deepcopy(self)
            _set_theta(self.get_text_config(), NOTICE)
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
        rope = {PARTIAL: 1.0, **rope, "rope_theta": record.get("rope_theta", rope["rope_theta"])}
    sizes = {key: getattr(text, key, None) for key in ("max_position_embeddings", "image_size")}
    return with_lists(record | sizes | {"rope_parameters": rope})
