"""Attention for any visibility and encoding: the way in, and what a traced graph does in place of loops."""

import torch
from torch import Tensor

from torch_rope._core.compat import can_wait_for, is_distributed, is_known, may_call_operators
from torch_rope.attention.pieces import attend_in_pieces, block_size
from torch_rope.attention.scores import attend_block
from torch_rope.attention.sdpa import sdpa
from torch_rope.attention.visibility import Visibility, of_queries
from torch_rope.encodings import PositionEncoding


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
    out = (attend_in_pieces if can_wait_for(q) else _attend_traced)(q, k, v, seen, scorer, scale, dropout)
    if seen.key_padding_mask is None:
        return out
    queries = q.shape[2]  # zero at padding, so that every route agrees there too
    return out * of_queries(seen.key_padding_mask, k.shape[2] - queries, queries).view(-1, 1, queries, 1)


def _attend_traced(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Visibility,
    scorer: PositionEncoding | None,
    scale: float,
    dropout: float,
) -> Tensor:
    queries, keys = q.shape[2], k.shape[2]
    if seen.window is not None and is_known(keys <= seen.window):
        seen = seen._replace(window=None)
    if queries != 1 and not is_known(keys <= block_size(q)):
        plain = scorer is None and seen.documents is None
        if plain and seen.causal and seen.key_padding_mask is not None and is_known(queries == keys):
            # A causal query cannot see padding that comes last, so there it needs no mask.
            order, places = _padding_last(seen.key_padding_mask.expand(q.shape[0], -1))
            q, k, v = (_reorder(x, order) for x in (q, k, v))
            return _reorder(
                _attend_traced(q, k, v, seen._replace(key_padding_mask=None), None, scale, dropout), places
            )
        masked = not plain or seen.window is not None or (seen.causal and seen.key_padding_mask is not None)
        if masked and may_call_operators() and (scorer is None or scorer._operator_handle is not None):
            from torch_rope.attention.operator import attend_opaquely

            parameters = [] if scorer is None else list(scorer.parameters())
            return attend_opaquely(q, k, v, seen, scale, scorer, dropout, parameters, None)
    return attend_block(q, k, v, seen, keys - queries, scorer, scale, dropout)


def _padding_last(real: Tensor) -> tuple[Tensor, Tensor]:
    """The token that goes to each slot, and the slot that each token goes to, counted through all rows."""
    slots = torch.arange(real.numel(), device=real.device)
    ranks = torch.where(real, real.cumsum(-1), real.sum(-1, keepdim=True) + (~real).cumsum(-1))
    places = (slots.view(real.shape)[:, :1] + ranks - 1).flatten()
    return slots.scatter(0, places, slots), places


def _reorder(x: Tensor, order: Tensor) -> Tensor:
    tokens = x.transpose(1, 2)
    return tokens.flatten(0, 1).index_select(0, order).view(tokens.shape).transpose(1, 2)
