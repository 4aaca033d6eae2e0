"""Cuts attention into documents and blocks of queries, so that no mask or bias covers the whole square."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torch_rope.attention.scores import attend_block
from torch_rope.attention.visibility import Visibility
from torch_rope.encodings import PositionEncoding, XPos

_MAX_SAVED_SCORES = 2**26  # past this, blocks are recomputed in the backward pass


def block_size(x: Tensor) -> int:
    """Queries at a time. A GPU prefers fewer, larger launches."""
    return 256 if x.is_cpu else 1024


def attend_in_pieces(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Visibility,
    scorer: PositionEncoding | None,
    scale: float,
    dropout: float,
) -> Tensor:
    """For tensors whose values can be read."""
    if seen.window is not None and seen.window >= k.shape[2]:
        seen = seen._replace(window=None)
    queries = q.shape[2]
    if queries <= block_size(q) or _needs_no_blocks(seen, scorer, queries == k.shape[2]):
        return attend_block(q, k, v, seen, k.shape[2] - queries, scorer, scale, dropout)
    if seen.documents is None:
        return _attend_in_blocks(q, k, v, seen, scorer, scale, dropout)
    spans = _group_documents(seen.documents[0], block_size(q) // 2)
    sizes = [stop - start for start, stop, _ in spans]
    outs = []
    for (start, stop, several), *qkv in zip(
        spans, q.split(sizes, 2), k.split(sizes, 2), v.split(sizes, 2), strict=True
    ):
        part = (seen if several else seen._replace(documents=None)).narrow(start, stop)
        outs.append(attend_in_pieces(qkv[0], qkv[1], qkv[2], part, scorer, scale, dropout))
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


def _needs_no_blocks(seen: Visibility, scorer: PositionEncoding | None, square: bool) -> bool:
    """Whether SDPA can take the whole span with no mask but a row."""
    if square and seen.is_just_causal():
        return scorer is None or (
            type(scorer) is XPos and seen.positions is not None and scorer.can_span(seen.positions)
        )
    return scorer is None and not seen.causal and seen.window is None and seen.documents is None


def _attend_in_blocks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Visibility,
    scorer: PositionEncoding | None,
    scale: float,
    dropout: float,
) -> Tensor:
    queries, keys, block = q.shape[2], k.shape[2], block_size(q)
    attend: Callable[..., Tensor] = attend_block
    reach = seen.reach()
    key_slice, value_slice = (_slicer(x, block, reach is not None) for x in (k, v))
    reach = keys if reach is None else reach
    scores = q.shape[0] * (1 if scorer is None else q.shape[1]) * queries * min(keys, reach + block)
    if torch.is_grad_enabled() and scores > _MAX_SAVED_SCORES:
        attend = partial(checkpoint, attend_block, use_reentrant=False)
    outs = []
    for first, piece in zip(range(keys - queries, keys, block), q.split(block, 2), strict=True):
        start = max(first - reach, 0)
        stop = min(first + block + (0 if seen.causal else reach), keys)
        near = key_slice(start, stop), value_slice(start, stop), seen.narrow(start, stop)
        outs.append(attend(piece, *near, first - start, scorer, scale, dropout))
    return _join(outs)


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
