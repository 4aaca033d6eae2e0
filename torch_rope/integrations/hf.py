"""The few things that every change to a transformers model needs."""

import copy
import gc
import re
from types import ModuleType
from typing import Any

import torch
from torch import nn

from torch_rope._core.checks import import_extra

OLDEST_VERSION = (5, 27)


def import_transformers() -> ModuleType:
    transformers = import_extra("transformers", "hf")
    if tuple(map(int, re.findall(r"\d+", transformers.__version__)[:2])) < OLDEST_VERSION:
        oldest = ".".join(map(str, OLDEST_VERSION))
        raise ImportError(
            f"transformers {transformers.__version__} is too old: changing its models needs "
            f"{oldest} or later; upgrade it"
        )
    return transformers


def pretrained_models(model: nn.Module) -> list[Any]:
    """The outermost transformers models in `model`, which may be a wrapper such as PEFT's."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    # By name, so that a torch.nn model does not import transformers.
    if any(base.__name__ == "PreTrainedModel" for base in type(model).__mro__):
        import_transformers()
        return [model]
    return [found for child in model.children() for found in pretrained_models(child)]


def whole_model(model: nn.Module) -> Any:
    """The one transformers model in `model`: the one whose config `save_pretrained` writes."""
    found = pretrained_models(model)
    if len(found) != 1:
        raise ValueError(
            f"model is a {type(model).__name__} that holds {len(found)} transformers models; pass exactly one"
        )
    # A module does not know its parent, which would go on saving the old config.
    pretrained_class = import_transformers().PreTrainedModel
    for other in gc.get_objects():
        is_another_model = issubclass(type(other), pretrained_class) and other is not found[0]
        if is_another_model and "_modules" in vars(other) and found[0] in other.modules():
            raise ValueError(
                f"model is a part of a {type(other).__name__}, whose saved config must record the change; "
                "pass the whole model"
            )
    return found[0]


def own_config(model: nn.Module) -> None:
    """Give the model copies of its configs, which other models may share, before they are edited."""
    copies: dict[int, Any] = {}
    config_class = import_transformers().PreTrainedConfig
    for module in model.modules():
        if isinstance(vars(module).get("config"), config_class):
            module.config = copy.deepcopy(module.config, copies)


def trial_run(model: Any, tokens: int = 4) -> Any:
    """Run a few tokens through the changed model, so that a misfit shows before the change is kept."""
    if model.device.type == "meta" and not hasattr(model, "hf_device_map"):
        return None
    device = "cpu" if model.device.type == "meta" else model.device
    modes = [(module, module.training) for module in model.modules()]
    try:
        for module, _ in modes:
            module.training = False  # dropout would draw from the user's random stream
        with torch.no_grad():
            return model.base_model(input_ids=torch.arange(3, 3 + tokens, device=device)[None])
    except Exception as error:
        raise ValueError(f"{type(model).__name__} does not run with this change: {error}") from error
    finally:
        for module, training in modes:
            module.training = training
