"""The few things that every change to a transformers model needs."""

import copy
import gc
from typing import Any

import torch
from torch import nn

from torch_rope.integrations.editing import evaluating
from torch_rope.integrations.hf_compat import base_config_class, import_transformers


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
    for parent in parents_of(found[0]):
        if isinstance(parent, import_transformers().PreTrainedModel):
            raise ValueError(
                f"model is a part of a {type(parent).__name__}, whose saved config must record the change; "
                "pass the whole model"
            )
    return found[0]


def parents_of(model: nn.Module) -> list[nn.Module]:
    """The modules that hold `model`, at any depth, and can be saved. A module does not know its parents."""
    return [
        other
        for other in gc.get_objects()
        if issubclass(type(other), nn.Module) and hasattr(type(other), "save_pretrained")
        if other is not model and "_modules" in vars(other) and model in other.modules()
    ]


def own_config(model: nn.Module) -> None:
    """Give the model copies of its configs, which other models may share, before they are edited."""
    copies: dict[int, Any] = {}
    config_class = base_config_class()
    for module in model.modules():
        if isinstance(vars(module).get("config"), config_class):
            module.config = copy.deepcopy(module.config, copies)


def trial_run(model: Any, tokens: int = 4, **options: Any) -> Any:
    """Run a few tokens through the changed model, so that a misfit shows before the change is kept."""
    if model.main_input_name != "input_ids" or (
        model.device.type == "meta" and not hasattr(model, "hf_device_map")
    ):
        return None
    device = "cpu" if model.device.type == "meta" else model.device
    try:
        with evaluating(model):  # dropout would draw from the user's random stream
            return model.base_model(input_ids=torch.arange(3, 3 + tokens, device=device)[None], **options)
    except Exception as error:
        raise ValueError(f"{type(model).__name__} does not run with this change: {error}") from error
