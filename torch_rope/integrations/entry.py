"""The entry of a stack of text layers, where the positions of a call are known."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_rope.integrations import hf_compat, relay
from torch_rope.integrations.editing import View

UNLIMITED = 2**31


@dataclass(frozen=True)
class Entry:
    arguments: tuple[str, ...]
    counts: bool = False  # an absolute encoding needs a position for each token
    # Ids whose defaults the stack would cut from buffers that are only as long as its old table.
    defaults: tuple[str, ...] = ()
    limits: tuple[str, ...] = ()  # attributes that its forward compares the length with


class SendsPositions:
    """Goes ahead of a stack."""

    _swap_entry: Entry
    _stock_class: Any

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        entry = self._swap_entry
        given = relay.by_name(entry.arguments, args, kwargs)
        tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
        ids = given.get("position_ids")
        ids = None if ids is None or ids.ndim > 2 else ids.reshape(-1, ids.shape[-1])
        counted = ids
        if tokens is not None and entry.counts and ids is None:
            counted = _count(tokens, given.get("attention_mask"), given)
        if tokens is not None and (missing := [name for name in entry.defaults if given.get(name) is None]):
            slots = _count(tokens, None, given).expand(len(tokens), -1)
            defaults = {"position_ids": slots, "token_type_ids": torch.zeros_like(slots)}
            args, kwargs = (), {**given, **{name: defaults[name] for name in missing}}
        outer = relay.set_positions(relay.Positions(ids, counted))
        try:
            if entry.limits:
                return self._stock_class.forward(_without_limits(self, entry.limits), *args, **kwargs)
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        finally:
            relay.set_positions(outer)


def _count(tokens: Tensor, mask: Any, given: dict[str, Any]) -> Tensor:
    length, cache = tokens.shape[1], hf_compat.find_cache(*given.values())
    cached = 0 if cache is None else hf_compat.cached_length(cache, None, given.get("cache_position"))
    slots = torch.arange(length, device=tokens.device) + cached
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return slots[None]
    return (mask.long().cumsum(-1) - 1).clamp(min=0).to(slots.device)[:, slots]


def _without_limits(holder: Any, paths: tuple[str, ...]) -> Any:
    """The attributes themselves stay, since the user's other code may size its batches by them."""
    replaced: dict[str, Any] = {}
    for path in paths:
        name, _, rest = path.partition(".")
        inner = replaced.get(name, getattr(holder, name))
        replaced[name] = _without_limits(inner, (rest,)) if rest else UNLIMITED
    return View(holder, replaced)
