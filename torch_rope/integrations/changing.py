"""What surrounds every `swap` and `extend_context` of a transformers model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from torch_rope.integrations import adapters, history, stored
from torch_rope.integrations.editing import add_mixin, all_or_nothing
from torch_rope.integrations.hf import own_config, whole_model
from torch_rope.integrations.report import Report


@contextmanager
def changing(model: nn.Module, call: dict[str, Any], report: Report) -> Iterator[Any]:
    """Yields the transformers model in `model`. What the block does to it is recorded, or undone."""
    pretrained = whole_model(model)
    with all_or_nothing(model):
        own_config(model)
        before, parameters = stored.position_settings(pretrained.config), set(pretrained.parameters())
        yield pretrained
        if report.changed:
            is_ours = stored.needs_our_loader(stored.read(pretrained.config))
            loaders = "only torch_rope.load_pretrained reads" if is_ours else "stock transformers reads"
            report.notes.append(f"{loaders} what save_pretrained writes")
        after = stored.position_settings(pretrained.config)
        weights = [name for name, each in pretrained.named_parameters() if each not in parameters]
        if weights or after != before:
            history.append(pretrained, call | {"weights": weights, "before": before})
            history.forget_if_undone(pretrained, after)
            add_mixin(pretrained.config, stored.SavesForAnyLoader)
            adapters.follow_wrappers(pretrained)
