"""Read the four-dimensional attention masks of transformers."""

import torch
from torch import Tensor

from torch_rope._core.compat import can_wait_for

_HIDING_BIAS = -1e4  # some code masks with this in place of the lowest number
_BLOCK_ELEMENTS = 2**22


def read_mask(mask: Tensor, queries: int, keys: int) -> tuple[Tensor, Tensor]:
    """The keys that are not padding, (batch, keys), and whether the whole mask is causal attention over them.

    `mask` broadcasts to (batch, heads, queries, keys), and the queries are the last keys.
    """
    past = keys - queries
    mask = mask[..., :keys].expand(-1, -1, queries, keys)
    key_padding_mask = _visible(
        torch.cat((mask[:, 0, -1, :past], mask[:, 0, :, past:].diagonal(0, 1, 2)), -1)
    )
    slots = torch.arange(keys, device=mask.device)

    def is_causal(start: int, stop: int) -> Tensor:
        block = mask[:, :, start:stop]
        expected = key_padding_mask[:, None, None] & (slots <= slots[past + start : past + stop, None])
        hidden = _hidden(block)
        matches = torch.where(expected, _visible(block), hidden).all(-1)
        is_padding = ~key_padding_mask[:, None, past + start : past + stop]
        return (matches | (is_padding & hidden.all(-1))).all()  # padding may also see nothing

    if not can_wait_for(mask):  # a graph has no loops
        return key_padding_mask, is_causal(0, queries)
    step = max(1, _BLOCK_ELEMENTS // mask[:, :, 0].numel())
    blocks = [is_causal(start, start + step) for start in range(0, queries, step)]
    return key_padding_mask, torch.stack(blocks).all()


def _visible(mask: Tensor) -> Tensor:
    return mask if mask.dtype is torch.bool else mask == 0


def _hidden(mask: Tensor) -> Tensor:
    return ~mask if mask.dtype is torch.bool else mask <= _HIDING_BIAS
