"""Attention under rectified RoPE: near and far keys are scored apart, and share one softmax."""

from typing import Any

import torch
from torch import Tensor

from torch_rope._core.compat import can_wait_for, is_readable
from torch_rope.attention.sdpa import hide, merge_parts, scores_of, sdpa, sdpa_part, weighted_values
from torch_rope.attention.visibility import Visibility


def attend_rectified(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visibility: Visibility,
    first: int,
    encoding: Any,
    scale: float,
    dropout: float,
) -> Tensor:
    """For a block of queries from key `first` on, with q and k as `Rectified.encode_qk` leaves them."""
    assert visibility.positions is not None
    queries, keys = q.shape[2], k.shape[2]
    q_positions = visibility.query_positions(first, queries)
    # Sorting the keys into zones reads their positions, which a decode step on a GPU must not wait for.
    if not (is_readable(q_positions) if queries == 1 else can_wait_for(q_positions)):
        return _attend_whole(q, k, v, visibility, first, q_positions, encoding, scale, dropout)
    # Keys before `mixed` are far from every query, and those from `near` on are near to all.
    mixed, near = _zones(encoding, q_positions, visibility, first)
    recent, recent_positions = visibility.narrow(mixed, keys), visibility.positions[:, mixed:]
    visible = recent.mask(first - mixed, queries, keys - mixed, q.device)
    near_q, near_k = (
        encoding.near_queries(q, q_positions),
        encoding.near_keys(k[:, :, mixed:], recent_positions),
    )
    if near == 0:
        return sdpa(near_q, near_k, v, visible, scale, dropout)

    far_q, parts = encoding.far_queries(q, q_positions), []
    if mixed > 0:
        unpadded = (
            None
            if visibility.key_padding_mask is None
            else visibility.key_padding_mask[:, None, None, :mixed]
        )
        parts.append(sdpa_part(far_q, k[:, :, :mixed], v[:, :, :mixed], unpadded, scale, dropout))
    if near > mixed:
        far = encoding.is_far(q_positions[:, None, :, None], recent_positions[:, None, None])
        far, visible = (far, ~far) if visible is None else (visible & far, visible & ~far)
        parts.append(
            sdpa_part(
                far_q, k[:, :, mixed:near], v[:, :, mixed:near], far[..., : near - mixed], scale, dropout
            )
        )
    parts.append(sdpa_part(near_q, near_k, v[:, :, mixed:], visible, scale, dropout))
    return merge_parts(parts)


def _attend_whole(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visibility: Visibility,
    first: int,
    q_positions: Tensor,
    encoding: Any,
    scale: float,
    dropout: float,
) -> Tensor:
    """The definition: score every pair both ways, and pick."""
    assert visibility.positions is not None
    far = encoding.is_far(q_positions[:, None, :, None], visibility.positions[:, None, None])
    visible = visibility.mask(first, q.shape[2], k.shape[2], q.device)
    near = encoding.near_queries(q, q_positions), encoding.near_keys(k, visibility.positions)
    scores = scores_of(encoding.far_queries(q, q_positions), k, scale).where(far, scores_of(*near, scale))
    return weighted_values(hide(scores, visible), v, dropout)


def _zones(encoding: Any, q_positions: Tensor, visibility: Visibility, first: int) -> tuple[int, int]:
    assert visibility.positions is not None
    ends = q_positions.aminmax(dim=-1, keepdim=True)
    far_from_all, far_from_some = (encoding.is_far(end, visibility.positions) for end in ends)
    if visibility.key_padding_mask is not None:
        far_from_all, far_from_some = (
            far_from_all | ~visibility.key_padding_mask,
            far_from_some & visibility.key_padding_mask,
        )
    slots = torch.arange(far_from_all.shape[1], device=far_from_all.device)
    edges = torch.stack((slots.where(~far_from_all, first).min(), slots.where(far_from_some, -1).max() + 1))
    mixed, near = edges.tolist()
    if visibility.differs_by_query():
        return 0, near  # every key needs a mask
    return min(mixed, near, first), near
