"""Find a config and read it as JSON. Nothing in it, or beside it, is ever run."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from torch_rope._core.checks import import_extra

MAX_CONFIG_BYTES = 16 * 2**20
_HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?(?<!\.json)")


class _TransformersConfig(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


Source = Mapping[str, Any] | _TransformersConfig | str | os.PathLike


def presets() -> list[str]:
    """The names of the configs that ship with the package.

    >>> "qwen3-8b" in presets()
    True
    """
    return sorted(path.stem for path in preset_folder().glob("*.json"))


def read_source(source: Source) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return source
    if isinstance(source, (str, os.PathLike)):
        return _read_file(_locate(source))
    if hasattr(source, "to_dict"):
        return source.to_dict()
    raise TypeError(
        f"source is a {type(source).__name__}; it must be a dict, a transformers config, a file, a folder, "
        "a preset's name or a Hub id"
    )


def preset_folder() -> Path:
    package = Path(__file__).parents[1]
    installed = package / "configs"
    return installed if installed.is_dir() else package.parent / "configs"


def _locate(source: str | os.PathLike) -> Path:
    path = os.path.expanduser(source)
    file = os.path.join(path, "config.json") if os.path.isdir(path) else path
    if os.path.exists(file):
        return Path(file)
    if isinstance(source, str) and source.lower() in presets():
        return preset_folder() / f"{source.lower()}.json"
    if file != path:
        raise FileNotFoundError(f"source={path!r} is a folder with no config.json; name the file itself")
    missing = f"source={path!r} is not a file, a folder or a preset ({', '.join(presets())})"
    if not (isinstance(source, str) and _HUB_ID.fullmatch(source)):
        raise FileNotFoundError(missing)
    try:
        hub = import_extra("huggingface_hub", "hf")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{missing}. If it is a Hub id: {error}") from error
    try:
        return Path(hub.hf_hub_download(source, "config.json"))
    except Exception as error:  # the client's network errors share no other base class
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(f"{missing}, and the Hub gave no config.json for it: {reason}") from error


def _read_file(path: Path) -> Mapping[str, Any]:
    with path.open("rb") as file:
        content = file.read(MAX_CONFIG_BYTES + 1)
    if len(content) > MAX_CONFIG_BYTES:
        raise ValueError(
            f"{path} is larger than {MAX_CONFIG_BYTES >> 20} MiB, the limit for a config; "
            "name the model's config.json"
        )
    return parse_object(content, path, "a config is a JSON object", "; name the model's config.json")


def parse_object(content: str | bytes, path: object, rule: str, advice: str = "") -> dict[str, Any]:
    """`rule` ends the error for JSON of another type, and `advice` the one for text that is not JSON."""
    try:
        parsed = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}){advice}") from error
    if not isinstance(parsed, dict):
        raise ValueError(f"{path} holds a JSON {type(parsed).__name__}; {rule}")
    return parsed
