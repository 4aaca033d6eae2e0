"""`swap`: give a model another position encoding."""

from typing import Any

from torch import nn

from torch_rope.encodings import PositionEncoding
from torch_rope.integrations.changing import changing
from torch_rope.integrations.choice import Choice
from torch_rope.integrations.editing import all_or_nothing
from torch_rope.integrations.hf import pretrained_models, whole_model
from torch_rope.integrations.patching import patch, rotary_modules
from torch_rope.integrations.report import Report
from torch_rope.integrations.swap_rotary import swap_rotary
from torch_rope.integrations.swap_text import FAMILIES, swap_text
from torch_rope.integrations.swap_torch import swap_torch
from torch_rope.integrations.swap_vit import swap_vit


def swap(
    model: nn.Module,
    encoding: str | PositionEncoding,
    *,
    length: int | tuple[int, int] | None = None,
    resize: str = "extend",
) -> Report:
    """Change a model's position encoding, in place, and keep its other weights.

    A model that cannot take the encoding raises an error, and stays as it was. Build the optimiser afterwards.

    Args:
        model: GPT-2, BERT, RoBERTa, XLM-RoBERTa, CamemBERT, ViT or a rotary model of transformers; or a
            transformer or attention module of `torch.nn`; or a module that holds one of these.
        encoding: "rotary", "sinusoidal", "learned", or an encoding of one of those kinds. A rotary model
            takes only a rotary one.
        length: The size of the table for "learned": a number of tokens, or for ViT the (rows, columns) of
            patches. The default is the present size. A `torch.nn` module has none, so it needs this.
        resize: How a text model's learned table gets its new length. "extend" keeps every row where it is,
            and "interpolate" stretches the table.

    Returns:
        A report of what changed, and of whether the model now needs fine-tuning.

    Examples:
        >>> layer = nn.TransformerEncoderLayer(32, 4)
        >>> swap(layer, "rotary").needs_fine_tuning
        True
    """
    choice = Choice.checked(encoding, length, resize)
    report = Report(f"{type(model).__name__} has a {choice.kind} encoding.")
    if not pretrained_models(model):
        with all_or_nothing(model):
            swap_torch(model, choice, report)
        return report
    if choice == Choice("rotary") and rotary_modules(whole_model(model)):
        return patch(model)
    with changing(model, {"call": "swap", **choice.to_dict()}, report) as pretrained:
        swap_pretrained(pretrained, choice, report)
    return report


def swap_pretrained(model: Any, choice: Choice, report: Report) -> None:
    model_type = model.config.model_type
    if model_type in FAMILIES:
        swap_text(model, choice, report)
    elif model_type == "vit":
        swap_vit(model, choice, report)
    elif not rotary_modules(model):
        raise ValueError(
            f"model has model_type={model_type!r}; swap handles {', '.join(FAMILIES)}, vit, "
            "rotary models and torch.nn attention"
        )
    elif choice.kind != "rotary":
        raise ValueError(f"encoding is {choice.kind}, but a rotary model can only take other rotary settings")
    else:
        swap_rotary(model, choice, report)
