"""Make a change travel with the PEFT adapters that are trained on the changed model.

An adapter's folder names a base model, and holds none. So the changes go into `adapter_config.json`, for
`load_pretrained` to repeat, and the weights that they made go among the adapter's. Two things stop PEFT from
putting the adapter on the unchanged base. A notice stands in place of the base's name. And a marker, the
position settings as bytes, stands under the key of one of the base's weights: a model that has those
settings takes it out before loading, and any other fails on its shape.
"""

import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torch_rope._core.checks import import_extra
from torch_rope.config.record import KEY, VERSION, read_record
from torch_rope.integrations import history, stored
from torch_rope.integrations.editing import add_mixin
from torch_rope.integrations.hf import parents_of, pretrained_models
from torch_rope.integrations.hf_compat import holds_adapter

_CONFIG_FILE, _WEIGHTS_STEM = "adapter_config.json", "adapter_model"
_BASE = "base_model_name_or_path"
_NOTICE = "load this adapter with torch_rope.load_pretrained"
_MARKER = b"torch_rope "
_TORCH_WRAPPERS = re.compile(r"\b_(orig_mod|\w+_wrapped_module)\.")
_PEFT_WRAPPERS = re.compile(r"\b(base_layer|original_module)\.")


class CarriesChange:
    """Goes ahead of a PEFT model, and of a transformers model that may hold adapters by itself."""

    def save_pretrained(self: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        (model,) = pretrained_models(self)
        files = _adapter_files(self, Path(save_directory))
        for config in self.peft_config.values() if files else ():
            if config.base_model_name_or_path == _NOTICE:  # it was loaded from a folder of ours
                config.base_model_name_or_path = model.name_or_path or None
                (config.auto_mapping or {}).pop(KEY, None)
        result = super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]
        if history.calls(model) and kwargs.get("is_main_process", True):
            for file in filter(Path.exists, files):
                _add_change(self, file, kwargs.get("state_dict") or {})
        return result

    def load_state_dict(self: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        return super().load_state_dict(_without_marker(self, state_dict), *args, **kwargs)  # type: ignore[misc]

    @classmethod
    def _load_pretrained_model(cls, *args: Any, **kwargs: Any) -> Any:
        """The `load_adapter` of transformers 5 comes here with files, and not to `load_state_dict`."""
        files = kwargs.get("checkpoint_files")
        if files and Path(files[0]).stem == _WEIGHTS_STEM:
            kwargs |= {"state_dict": _read_tensors(Path(files[0])), "checkpoint_files": []}
        if kwargs.get("state_dict") and "model" in kwargs:
            kwargs["state_dict"] = _without_marker(kwargs["model"], kwargs["state_dict"])
        return super()._load_pretrained_model(*args, **kwargs)  # type: ignore[misc]


def _without_marker(loader: nn.Module, state_dict: Any) -> Any:
    for key in [key for key, tensor in state_dict.items() if _is_marker(tensor)]:
        needed = json.loads(bytes(state_dict[key].flatten().tolist()).removeprefix(_MARKER))
        check_settings(pretrained_models(loader)[0], needed)
        state_dict = {name: tensor for name, tensor in state_dict.items() if name != key}
    return state_dict


def check_settings(model: Any, needed: dict[str, Any]) -> None:
    present = stored.position_settings(model.config)
    for key in sorted(needed.keys() | present.keys()):
        if needed.get(key) != present.get(key):
            raise ValueError(
                f"the adapter was trained on a model with {key}={needed.get(key)}, and this one has "
                f"{present.get(key)}; use torch_rope.load_pretrained on the adapter's folder, or load the "
                "adapter onto the model that it was trained on"
            )


def adapter_record(entries: dict[str, Any]) -> dict[str, Any]:
    """From the entries of an `adapter_config.json`; for an adapter of an unchanged model, only the base."""
    record = (entries.get("auto_mapping") or {}).get(KEY)
    return {_BASE: entries.get(_BASE)} if record is None else read_record(record)


def unwrapped(name: str) -> str:
    """The name that a weight had before PEFT or torch wrapped its module."""
    return _PEFT_WRAPPERS.sub("", _TORCH_WRAPPERS.sub("", name))


def follow_wrappers(model: nn.Module) -> None:
    """For a model that has its adapters already. `_on_registration` sees to those that come later."""
    if hasattr(model, "peft_config"):
        add_mixin(model, CarriesChange)
    for parent in parents_of(model):
        if _is_from_peft(parent):
            add_mixin(parent, CarriesChange)


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """PEFT tells a model nothing when it wraps it, but torch reports every new child of a module."""
    if name not in ("base_model", "model") or child is None or not _is_from_peft(parent):
        return
    for model in (child, getattr(child, "model", None)):  # a tuner stands between a PEFT model and its base
        config = None if model is None else vars(model).get("config")
        if isinstance(config, stored.SavesForAnyLoader) or hasattr(config, KEY):
            add_mixin(parent if hasattr(type(parent), "save_pretrained") else model, CarriesChange)
            return


nn.modules.module.register_module_module_registration_hook(_on_registration)


def _is_from_peft(module: nn.Module) -> bool:
    return any(base.__module__.startswith("peft.") for base in type(module).__mro__)


def _adapter_files(saver: Any, folder: Path) -> list[Path]:
    if not _is_from_peft(saver):
        return [folder / _CONFIG_FILE] if holds_adapter(saver) else []
    return [folder / ("" if name == "default" else name) / _CONFIG_FILE for name in saver.peft_config]


def _add_change(saver: Any, file: Path, state_dict: dict[str, Tensor]) -> None:
    (model,) = pretrained_models(saver)
    entries = json.loads(file.read_bytes())
    if entries[_BASE] == _NOTICE:  # from an earlier save, and left out of this one
        return
    settings = stored.position_settings(model.config)
    weights_file = max(file.parent.glob(f"{_WEIGHTS_STEM}.*"), key=lambda each: each.stat().st_mtime_ns)
    _add_tensors(saver, weights_file, settings, state_dict)
    record = {
        "version": VERSION,
        _BASE: entries[_BASE],
        "architecture": type(model).__name__,
        "num_labels": model.config.num_labels,
        "vocab_size": getattr(model.config.get_text_config(), "vocab_size", None),
        "changes": history.calls(model),
        "settings": settings,
    }
    # The one entry that PEFT leaves free; it warns about any new one.
    entries |= {"auto_mapping": {**(entries.get("auto_mapping") or {}), KEY: record}, _BASE: _NOTICE}
    file.write_text(json.dumps(entries, indent=2), "utf-8")


def _read_tensors(file: Path) -> dict[str, Tensor]:
    if file.suffix == ".safetensors":  # into memory, since the file may be written again
        return import_extra("safetensors.torch", "hf").load(file.read_bytes())
    return torch.load(file, "cpu", weights_only=True)


def _add_tensors(saver: Any, file: Path, settings: dict[str, Any], state_dict: dict[str, Tensor]) -> None:
    tensors = _read_tensors(file)
    (model,) = pretrained_models(saver)
    path = next(name for name, module in saver.named_modules() if module is model)
    prefix = _TORCH_WRAPPERS.sub("", f"{path or 'base_model.model'}.")
    new_weights, unused = history.new_weights(model), []
    for name, parameter in model.named_parameters():
        key = prefix + (name := _TORCH_WRAPPERS.sub("", name))
        if unwrapped(name) in new_weights:
            tensors[key] = state_dict.get(key, parameter).detach().contiguous()
        elif key not in tensors and not saver.peft_config.keys() & name.split("."):
            unused.append((parameter.ndim != 1, len(key), key))  # best a norm, which nothing wraps or ties
    marker = list(_MARKER + json.dumps(settings).encode())
    tensors[min(unused)[-1]] = torch.tensor([[marker]], dtype=torch.uint8, device="cpu")
    if file.suffix == ".safetensors":
        import_extra("safetensors.torch", "hf").save_file(tensors, file, metadata={"format": "pt"})
    else:
        torch.save(tensors, file)


def _is_marker(tensor: Any) -> bool:
    if not isinstance(tensor, Tensor) or tensor.dtype is not torch.uint8 or tensor.ndim != 3:
        return False
    return bytes(tensor.flatten()[: len(_MARKER)].tolist()) == _MARKER
