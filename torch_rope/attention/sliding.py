"""A bias by distance, for consecutive positions: each query's row is its neighbour's, slid along by one.

So SDPA can read them all from one row per head, which stays in the CPU's cache.
"""

import torch
from torch import Tensor

from torch_rope.attention.sdpa import sdpa
from torch_rope.attention.visibility import Visibility, band
from torch_rope.encodings import PositionEncoding
from torch_rope.tracing import is_readable

_MIN_QUERIES = 96  # for fewer, the whole bias is built sooner


def slides(q: Tensor, seen: Visibility) -> bool:
    positions = seen.positions
    if positions is None or not is_readable(positions) or q.shape[2] < _MIN_QUERIES:
        return False
    return seen.real is None and seen.documents is None and bool((positions.diff() == 1).all())


def attend_sliding(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Visibility,
    first: int,
    encoding: PositionEncoding,
    scale: float,
    dropout: float,
) -> Tensor:
    """For a block of queries from key `first` on."""
    queries, keys = q.shape[2], k.shape[2]
    # The last query's row, with the further keys that each earlier query brings into view.
    last, slots = first + queries - 1, torch.arange(keys + queries - 1, device=q.device)[None]
    _, _, bias = encoding.encode_scores(q, k, slots[:, last : last + 1], slots, scale)
    assert bias is not None
    row = bias[:, :, 0]
    if seen.causal or seen.window is not None:
        row = row.where(band(last, 1, slots.shape[1], seen.causal, seen.window, q.device)[0], -torch.inf)
    # Strides cannot be negative, so the queries go in last first.
    return sdpa(q.flip(2), k, v, row.unfold(2, keys, 1), scale, dropout).flip(2)
