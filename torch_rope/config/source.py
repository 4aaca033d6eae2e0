"""Find a config and read it as JSON. Nothing in it, or beside it, is ever run."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from torch_rope._core.checks import import_extra

MAX_CONFIG_BYTES = 16 * 2**20
# An adapter's file is found so that it can be refused as what it is.
_FILE_NAMES = ("config.json", "params.json", "adapter_config.json")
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
    files = [os.path.join(path, name) for name in _FILE_NAMES] if os.path.isdir(path) else [path]
    if file := next(filter(os.path.exists, files), None):
        return Path(file)
    if isinstance(source, str) and source.lower() in presets():
        return preset_folder() / f"{source.lower()}.json"
    if os.path.isdir(path):
        raise FileNotFoundError(
            f"source={path!r} is a folder with no config.json or params.json; name the file itself"
        )
    missing = f"source={path!r} is not a file, a folder or a preset ({', '.join(presets())})"
    if not (isinstance(source, str) and _HUB_ID.fullmatch(source)):
        raise FileNotFoundError(missing)
    try:
        hub, errors = (import_extra(name, "hf") for name in ("huggingface_hub", "huggingface_hub.errors"))
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{missing}. If it is a Hub id: {error}") from error
    for name in _FILE_NAMES:
        try:
            return Path(hub.hf_hub_download(source, name))
        except Exception as error:  # the client's network errors share no other base class
            if problem := _hub_problem(error, errors):
                raise FileNotFoundError(f"{missing}, and {problem}") from error
    raise FileNotFoundError(
        f"source={path!r} is a Hub repository with no config.json or params.json at its top"
    )


def _hub_problem(error: Exception, errors: ModuleType) -> str | None:
    """What kept the Hub from giving a file; None if the repository just lacks it."""
    if isinstance(error, errors.GatedRepoError):
        return "its Hub repository is gated; ask for access on the model's page, then run `hf auth login`"
    if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
        return None
    # The client reports most failures as a file that its cache lacks, with the real one as the cause.
    cause = (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if status == 403 or "Invalid credentials" in str(cause):
        return f"the Hub refused your token (status {status}); run `hf auth login` with one that may read it"
    if status in (401, 404):  # the Hub tells a visitor nothing about private repositories
        return (
            "its Hub repository was not found: it does not exist, or is private; check the name, "
            "or run `hf auth login`"
        )
    reason = str(cause).strip().partition("\n")[0]
    if isinstance(error, errors.HFValidationError):
        return f"it is not a valid Hub id: {reason}"
    return f"the Hub could not be reached ({reason}); check the connection, or pass a local copy"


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
