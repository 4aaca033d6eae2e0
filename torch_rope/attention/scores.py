"""Attention for one block of queries, with its mask and whatever the encoding does to the scores."""

import torch
from torch import Tensor

from torch_rope._core.compat import is_readable
from torch_rope.attention.rectified import attend_rectified
from torch_rope.attention.sdpa import hide, sdpa
from torch_rope.attention.visibility import Visibility, band
from torch_rope.encodings import ALiBi, PositionEncoding, Rectified, T5Bias

_MIN_SLIDING_QUERIES = 96  # for fewer, the whole bias is built sooner


def attend_block(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Visibility,
    first: int,
    scorer: PositionEncoding | None,
    scale: float,
    dropout: float,
) -> Tensor:
    """For the queries from key `first` on."""
    queries, keys, bias = q.shape[2], k.shape[2], None
    if scorer is not None:
        assert seen.positions is not None
        if isinstance(scorer, Rectified):
            return attend_rectified(q, k, v, seen, first, scorer, scale, dropout)
        if type(scorer) in (ALiBi, T5Bias) and _is_worth_sliding(seen, seen.positions, queries):
            # Strides cannot be negative, so the queries go in last first.
            bias = _sliding_bias(q, k, seen, first, scorer, scale)
            return sdpa(q.flip(2), k, v, bias, scale, dropout).flip(2)
        q, k, bias = scorer.encode_scores(q, k, seen.query_positions(first, queries), seen.positions, scale)
    if bias is None and seen.is_just_causal() and queries == keys:
        mask, causal = None, True
    else:
        mask, causal = seen.mask(first, queries, keys, q.device), False
        mask = mask if bias is None else hide(bias, mask)
    if scorer is None or q.dtype is v.dtype:
        return sdpa(q, k, v, mask, scale, dropout, causal)
    with torch.autocast(q.device.type, enabled=False):  # the encoding needs the wider dtype
        return sdpa(q, k, v.to(q.dtype), mask, scale, dropout, causal).to(v.dtype)


def _is_worth_sliding(seen: Visibility, positions: Tensor, queries: int) -> bool:
    if not is_readable(positions) or queries < _MIN_SLIDING_QUERIES:
        return False
    return seen.key_padding_mask is None and seen.documents is None and bool((positions.diff() == 1).all())


def _sliding_bias(
    q: Tensor, k: Tensor, seen: Visibility, first: int, scorer: PositionEncoding, scale: float
) -> Tensor:
    """At consecutive positions, a query's bias is the next one's, slid along by a key.

    So all are views of one row for each head, which stays in the CPU's cache. The last query comes first.
    """
    queries, keys = q.shape[2], k.shape[2]
    last, slots = first + queries - 1, torch.arange(keys + queries - 1, device=q.device)[None]
    _, _, row = scorer.encode_scores(q, k, slots[:, last : last + 1], slots, scale)
    assert row is not None
    if seen.causal or seen.window is not None:
        row = hide(row, band(last, 1, slots.shape[1], seen.causal, seen.window, q.device))
    return row[:, :, 0].unfold(2, keys, 1)
