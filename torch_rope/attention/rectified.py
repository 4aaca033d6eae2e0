"""Attention under rectified RoPE: near and far keys are scored apart, and share one softmax."""

import ctypes

from torch import Tensor

from torch_rope._core.compat import can_wait_for
from torch_rope.attention.sdpa import hide, merge_parts, scores_of, sdpa, sdpa_part, weighted_values
from torch_rope.attention.visibility import Visibility
from torch_rope.encodings import Rectified

_FEW_KEYS = 192  # too few to be worth sorting into near and far


def attend_rectified(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Visibility,
    first: int,
    encoding: Rectified,
    scale: float,
    dropout: float,
) -> Tensor:
    """For a block of queries from key `first` on, with q and k as `Rectified.encode_qk` leaves them."""
    assert seen.positions is not None
    queries, keys = q.shape[2], k.shape[2]
    q_positions = seen.query_positions(first, queries)
    if not can_wait_for(q_positions) or (queries > 1 and keys <= _FEW_KEYS):
        return _attend_whole(q, k, v, seen, first, q_positions, encoding, scale, dropout)
    # Keys before `mixed` are far from every query, and those from `near` on are near to all.
    mixed, near = _zones(encoding, q_positions, seen, first)
    recent, recent_positions = seen.narrow(mixed, keys), seen.positions[:, mixed:]
    visible = recent.mask(first - mixed, queries, keys - mixed, q.device)
    near_q, near_k = (
        encoding.near_queries(q, q_positions),
        encoding.near_keys(k[:, :, mixed:], recent_positions),
    )
    if near == 0:
        return sdpa(near_q, near_k, v, visible, scale, dropout)

    far_q, parts = encoding.far_queries(q, q_positions), []
    if mixed > 0:
        real = None if seen.key_padding_mask is None else seen.key_padding_mask[:, None, None, :mixed]
        parts.append(sdpa_part(far_q, k[:, :, :mixed], v[:, :, :mixed], real, scale, dropout))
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
    seen: Visibility,
    first: int,
    q_positions: Tensor,
    encoding: Rectified,
    scale: float,
    dropout: float,
) -> Tensor:
    """The definition: score every pair both ways, and pick."""
    assert seen.positions is not None
    far = encoding.is_far(q_positions[:, None, :, None], seen.positions[:, None, None])
    visible = seen.mask(first, q.shape[2], k.shape[2], q.device)
    near = encoding.near_queries(q, q_positions), encoding.near_keys(k, seen.positions)
    if can_wait_for(far) and not far.any():
        return sdpa(*near, v, visible, scale, dropout)
    scores = scores_of(encoding.far_queries(q, q_positions), k, scale).where(far, scores_of(*near, scale))
    return weighted_values(hide(scores, visible), v, dropout)


def _zones(encoding: Rectified, q_positions: Tensor, seen: Visibility, first: int) -> tuple[int, int]:
    assert seen.positions is not None
    if q_positions.shape[1] == 1:
        far_from_all = far_from_some = encoding.is_far(q_positions, seen.positions)
    else:
        ends = q_positions.aminmax(dim=-1, keepdim=True)
        far_from_all, far_from_some = (encoding.is_far(end, seen.positions) for end in ends)
    if seen.key_padding_mask is not None:
        far_from_all, far_from_some = (
            far_from_all | ~seen.key_padding_mask,
            far_from_some & seen.key_padding_mask,
        )
    # As bytes on the host, where one search replaces several tensor operations.
    near = max(row.rfind(1) for row in _rows_as_bytes(far_from_some)) + 1
    if seen.window is not None or seen.documents is not None:
        return 0, near  # these rules differ by query, so every key needs a mask
    return min(near, first, *((row + b"\0").find(0) for row in _rows_as_bytes(far_from_all))), near


def _rows_as_bytes(flags: Tensor) -> list[bytes]:
    flags = flags.cpu().contiguous()
    whole, width = ctypes.string_at(flags.data_ptr(), flags.numel()), flags.shape[1]
    return [whole[start : start + width] for start in range(0, len(whole), width)]
