"""Which keys a query may see."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_rope.tracing import can_wait_for


class Visibility(NamedTuple):
    """The rules, and facts about each key as (batch or 1, keys). The queries are keys too, by default the last.

    With a `window`, a query sees keys fewer than that many real tokens away.
    """

    causal: bool
    window: int | None = None
    real: Tensor | None = None
    documents: Tensor | None = None
    positions: Tensor | None = None

    def narrow(self, start: int, stop: int) -> "Visibility":
        real, documents, positions = (None if fact is None else fact[:, start:stop] for fact in self[2:])
        return Visibility(self.causal, self.window, real, documents, positions)

    def mask(self, first: int, queries: int, keys: int, device: torch.device) -> Tensor | None:
        """(batch or 1, 1, queries or 1, keys) for the queries from key `first` on; None if all is visible."""
        ordered = self.causal and queries != 1
        if not ordered and self.window is None and self.documents is None:
            # A row of nothing but padding sees itself, since an empty softmax is NaN.
            return (
                None if self.real is None else (self.real | ~self.real.any(-1, keepdim=True))[:, None, None]
            )
        slot = torch.arange(keys, device=device)[None]

        def pairs(fact: Tensor) -> tuple[Tensor, Tensor]:
            return fact.narrow(1, first, queries)[:, None, :, None], fact[:, None, None]

        query, key = pairs(slot)
        rules = [key <= query] if ordered else []
        if self.window is not None:
            query_rank, key_rank = pairs(slot if self.real is None else self.real.cumsum(-1))
            rules.append(key_rank > query_rank - self.window)
            if not self.causal:
                rules.append(key_rank < query_rank + self.window)
        if self.documents is not None:
            rules.append(torch.eq(*pairs(self.documents)))
        if self.real is not None:
            rules.append(self.real[:, None, None] | (key == query))
        visible = rules[0]
        for rule in rules[1:]:
            visible = visible & rule
        return visible

    def query_positions(self, first: int, queries: int) -> Tensor:
        """Padding borrows a real query's position, so that it cannot stretch their range."""
        assert self.positions is not None
        positions = self.positions.narrow(1, first, queries)
        if self.real is None:
            return positions
        real = self.real.narrow(1, first, queries)
        return positions.where(real, positions.where(real, positions.min()).amax(-1, keepdim=True))

    def reach(self, trailing: bool = False) -> int | None:
        """How many slots away a visible key can be: the window, plus any padding inside it. None is any.

        `trailing` counts the padding after a row's last real token, as a later query would.
        """
        if self.window is None or self.real is None:
            return None if self.window is None else self.window - 1
        if not can_wait_for(self.real) or self.real.numel() == 0:
            return None
        rank = self.real.cumsum(-1)
        remaining = rank[:, -1:] - rank
        inside = ~self.real & (rank > 0) & (remaining < self.window - 1 if trailing else remaining > 0)
        return self.window - 1 + int(inside.sum(-1).max())
