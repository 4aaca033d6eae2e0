"""Attention for any visibility and encoding. It works in pieces, so that no mask covers the whole square."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torch_rope.attention.rectified import attend_rectified
from torch_rope.attention.sdpa import sdpa
from torch_rope.attention.sliding import attend_sliding, slides
from torch_rope.attention.visibility import Visibility, of_queries
from torch_rope.encodings import PositionEncoding, Rectified, XPos
from torch_rope.encodings.biases import HeadBias
from torch_rope.tracing import can_wait_for, is_distributed, is_eager, is_known, may_call_operators

_BLOCK = {"cpu": 256}  # queries at a time; a GPU prefers fewer, larger launches
_DEFAULT_BLOCK = 1024
_MAX_SAVED_SCORES = 2**26  # past this, blocks are recomputed in the backward pass


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Visibility,
    scale: float,
    encoding: PositionEncoding | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """softmax(scale * q.k) v for (batch, heads, seq, head_dim) tensors, where the queries are the last keys.

    q and k come from `encoding.encode_qk`. An encoding that acts on the scores needs `seen.positions`.
    """
    scorer = encoding if encoding is not None and encoding.acts_on_scores else None
    if is_distributed(q):
        from torch_rope.attention.sharded import attend_shards

        return attend_shards(q, k, v, seen, scale, scorer, dropout)
    if q.numel() == 0:
        return sdpa(q, k, v, None, scale, dropout)
    real, queries = seen.real, q.shape[2]
    if real is None:
        return _attend_any(q, k, v, seen, scorer, scale, dropout)
    only_padded = seen.causal and scorer is None and seen.documents is None
    if only_padded and not is_eager() and not _is_short(k) and is_known(queries == k.shape[2]):
        # A graph has no loop over blocks. But a causal query cannot see padding that comes last.
        order, places = _padding_last(real.expand(q.shape[0], -1))
        q, k, v = (_reorder(x, order) for x in (q, k, v))
        out = _reorder(_attend_any(q, k, v, seen._replace(real=None), None, scale, dropout), places)
    else:
        out = _attend_any(q, k, v, seen, scorer, scale, dropout)
    # Zero at padding, so that both ways agree there too.
    return out * of_queries(real, real.shape[1] - queries, queries).view(-1, 1, queries, 1)


def _padding_last(real: Tensor) -> tuple[Tensor, Tensor]:
    """The token that goes to each slot, and the slot that each token goes to, counted through all rows."""
    slots = torch.arange(real.numel(), device=real.device)
    ranks = torch.where(real, real.cumsum(-1), real.sum(-1, keepdim=True) + (~real).cumsum(-1))
    places = (slots.view(real.shape)[:, :1] + ranks - 1).flatten()
    return slots.scatter(0, places, slots), places


def _reorder(x: Tensor, order: Tensor) -> Tensor:
    tokens = x.transpose(1, 2)
    return tokens.flatten(0, 1).index_select(0, order).view(tokens.shape).transpose(1, 2)


def _is_short(k: Tensor) -> bool:
    return is_known(k.shape[2] <= _block_size(k))


def _attend_any(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Visibility,
    scorer: PositionEncoding | None,
    scale: float,
    dropout: float,
) -> Tensor:
    if may_call_operators() and q.shape[2] != 1 and not _is_short(k):
        masked = (
            seen.window is not None or seen.documents is not None or (seen.causal and seen.real is not None)
        )
        if masked if scorer is None else scorer._handle is not None:
            from torch_rope.attention.operator import attend_opaquely

            parameters = [] if scorer is None else list(scorer.parameters())
            return attend_opaquely(q, k, v, seen, scale, scorer, dropout, parameters, None)
    if seen.documents is None or not can_wait_for(seen.documents) or k.shape[2] <= _block_size(q):
        return _attend_span(q, k, v, seen, scorer, scale, dropout)
    spans = _group_documents(seen.documents[0], _block_size(q) // 2)
    sizes = [stop - start for start, stop, _ in spans]
    outs = []
    for (start, stop, several), *qkv in zip(
        spans, q.split(sizes, 2), k.split(sizes, 2), v.split(sizes, 2), strict=True
    ):
        part = (seen if several else seen._replace(documents=None)).narrow(start, stop)
        outs.append(_attend_span(qkv[0], qkv[1], qkv[2], part, scorer, scale, dropout))
    return _join(outs)


def _group_documents(documents: Tensor, limit: int) -> list[tuple[int, int, bool]]:
    """(start, stop, several): each long document alone, and short ones together up to `limit` tokens."""
    bounds = [0, *torch.unique_consecutive(documents, return_counts=True)[1].cumsum(0).tolist()]
    spans: list[tuple[int, int, bool]] = []
    for start, stop in pairwise(bounds):
        if spans and stop - spans[-1][0] <= limit:
            spans[-1] = (spans[-1][0], stop, True)
        else:
            spans.append((start, stop, False))
    return spans


def _attend_span(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Visibility,
    scorer: PositionEncoding | None,
    scale: float,
    dropout: float,
) -> Tensor:
    queries, keys, splittable = q.shape[2], k.shape[2], can_wait_for(q)
    if splittable and seen.window is not None and seen.window >= keys:
        seen = seen._replace(window=None)
    block = _block_size(q)
    if not splittable or queries <= block or _needs_no_blocks(seen, scorer, queries == keys):
        return _attend_block(q, k, v, seen, keys - queries, scorer, scale, dropout)

    attend_block: Callable[..., Tensor] = _attend_block
    reach = seen.reach()
    key_slice, value_slice = (_slicer(x, block, reach is not None) for x in (k, v))
    reach = keys if reach is None else reach
    scores = q.shape[0] * (1 if scorer is None else q.shape[1]) * queries * min(keys, reach + block)
    if torch.is_grad_enabled() and scores > _MAX_SAVED_SCORES:
        attend_block = partial(checkpoint, attend_block, use_reentrant=False)
    outs = []
    for first, piece in zip(range(keys - queries, keys, block), q.split(block, 2), strict=True):
        start = max(first - reach, 0)
        stop = min(first + block + (0 if seen.causal else reach), keys)
        outs.append(
            attend_block(
                piece,
                key_slice(start, stop),
                value_slice(start, stop),
                seen.narrow(start, stop),
                first - start,
                scorer,
                scale,
                dropout,
            )
        )
    return _join(outs)


def _needs_no_blocks(seen: Visibility, scorer: PositionEncoding | None, square: bool) -> bool:
    """Whether SDPA can take the whole span with no mask but a row."""
    if square and seen.is_just_causal():
        return scorer is None or (
            isinstance(scorer, XPos) and seen.positions is not None and scorer.can_span(seen.positions)
        )
    return scorer is None and not seen.causal and seen.window is None and seen.documents is None


def _attend_block(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Visibility,
    first: int,
    scorer: PositionEncoding | None,
    scale: float,
    dropout: float,
) -> Tensor:
    if isinstance(scorer, Rectified):
        return attend_rectified(q, k, v, seen, first, scorer, scale, dropout)
    queries, keys, bias = q.shape[2], k.shape[2], None
    if scorer is not None:
        assert seen.positions is not None
        if isinstance(scorer, HeadBias) and slides(q, seen):
            return attend_sliding(q, k, v, seen, first, scorer, scale, dropout)
        q, k, bias = scorer.encode_scores(q, k, seen.query_positions(first, queries), seen.positions, scale)
    causal = False
    if bias is None and seen.is_just_causal() and queries == keys:
        causal = True
    mask = None if causal else seen.mask(first, queries, keys, q.device)
    if bias is not None:
        mask = bias if mask is None else bias.where(mask, -torch.inf)
    if scorer is None or q.dtype is v.dtype:
        return sdpa(q, k, v, mask, scale, dropout, causal)
    with torch.autocast(q.device.type, enabled=False):  # the encoding needs the wider dtype
        return sdpa(q, k, v.to(q.dtype), mask, scale, dropout, causal).to(v.dtype)


def _block_size(q: Tensor) -> int:
    return _BLOCK.get(q.device.type, _DEFAULT_BLOCK)


def _slicer(x: Tensor, block: int, short: bool) -> Callable[[int, int], Tensor]:
    """The gradient of a slice is as long as `x`, so many short slices would take quadratic time."""
    if not (short and x.requires_grad):
        return lambda start, stop: x[:, :, start:stop]
    pieces = x.split(block, 2)
    return lambda start, stop: torch.cat(pieces[start // block : -(-stop // block)], 2).narrow(
        2, start % block, stop - start
    )


def _join(outs: list[Tensor]) -> Tensor:
    """With tokens outermost in memory, as the output projection wants them."""
    return outs[0] if len(outs) == 1 else torch.cat([out.transpose(1, 2) for out in outs], 1).transpose(1, 2)
