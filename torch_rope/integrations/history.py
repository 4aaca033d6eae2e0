"""The changes that a model has had since it was built or loaded, for adapters to repeat on its base."""

from typing import Any

from torch import nn

_ATTRIBUTE = "_position_changes"


def calls(model: nn.Module) -> tuple[dict[str, Any], ...]:
    """Each has `call`, its arguments, the `weights` that it made, and the position settings `before` it."""
    return vars(model).get(_ATTRIBUTE, ())


def last_call(model: nn.Module) -> str | None:
    return calls(model)[-1]["call"] if calls(model) else None


def append(model: nn.Module, call: dict[str, Any]) -> None:
    vars(model)[_ATTRIBUTE] = (*calls(model), call)


def add_weights(model: nn.Module, names: list[str]) -> None:
    """The last call changed these too. It has been forgotten if it undid the earlier ones."""
    forgotten: dict[str, Any] = {"call": "fit", "weights": [], "before": None}
    *earlier, last = calls(model) or (forgotten,)
    vars(model)[_ATTRIBUTE] = (*earlier, last | {"weights": list(dict.fromkeys((*last["weights"], *names)))})


def new_weights(model: nn.Module) -> set[str]:
    return {name for call in calls(model) for name in call["weights"]}


def forget_if_undone(model: nn.Module, settings: dict[str, Any]) -> None:
    """`settings` are the model's position settings now."""
    if calls(model) and calls(model)[0]["before"] == settings and not new_weights(model):
        del vars(model)[_ATTRIBUTE]
