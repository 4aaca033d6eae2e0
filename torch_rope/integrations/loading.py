"""`load_pretrained`: read back what `save_pretrained` wrote after `patch`, `swap` or `extend_context`."""

import os
from contextlib import suppress
from typing import Any

from torch_rope.integrations import stored
from torch_rope.integrations.choice import Choice
from torch_rope.integrations.context import extend
from torch_rope.integrations.hf import import_transformers
from torch_rope.integrations.patching import patch
from torch_rope.integrations.report import Report
from torch_rope.integrations.swapping import swap_pretrained

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def load_pretrained(folder: str | os.PathLike[str], *, model_class: Any = None, **options: Any) -> Any:
    """Load a transformers model with the encoding that it was saved with. A rotary model comes patched.

    `folder` may also be a Hub id. `model_class` picks another head than the saved one, and may be an Auto
    class. `options`, such as `dtype`, go to `from_pretrained`. No code from the folder is ever run.
    """
    transformers = import_transformers()
    if options.pop("trust_remote_code", False):
        raise ValueError("trust_remote_code=True is not supported; load the model yourself, then call patch")
    hub_options = {key: options[key] for key in _HUB_OPTIONS if key in options}
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, **hub_options)
    architecture = _architecture(config, model_class)
    record = stored.read(config)
    if stored.needs_our_loader(record):
        architecture = _changed_on_construction(architecture)
    loaded = architecture.from_pretrained(folder, **options)
    model = loaded[0] if options.get("output_loading_info") else loaded
    if stored.is_rectified(record):  # it is checked by a trial run, which needs the weights
        extend(model, record["context"], Report(""))
    stored.hide_theta(model.config)
    with suppress(ValueError):  # a model that cannot be patched is right as it is
        patch(model)
    return loaded


def _architecture(config: Any, model_class: Any) -> Any:
    transformers = import_transformers()
    if model_class is None:
        model_class = getattr(transformers, (config.architectures or [""])[0], None)
    elif hasattr(model_class, "_model_mapping"):
        model_class = model_class._model_mapping.get(type(config), None)
    if not (isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)):
        raise ValueError(
            f"no transformers class was found for this {config.model_type!r} config, saved with "
            f"architectures={config.architectures}; pass model_class="
        )
    return model_class


def _changed_on_construction(architecture: Any) -> Any:
    """A stand-in for the class that applies the record before any weights load, so that all of them fit."""

    def build(cls: type, config: Any, *args: Any, **kwargs: Any) -> Any:
        record = stored.read(config)
        stored.reveal_theta(config)
        stored.write(config, {})
        model = architecture(config, *args, **kwargs)
        if "encoding" in record:
            swap_pretrained(model, Choice.checked(stored.from_plain(record["encoding"])), Report(""))
        stored.write(model.config, record)
        stored.reveal_theta(model.config)  # from_pretrained goes on to fill the stock buffers from it
        return model

    return type(
        architecture.__name__, (architecture,), {"__new__": build, "__module__": architecture.__module__}
    )
