"""Works out where a call's tokens are, from its positions, mask, documents and cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_rope._core.checks import describe
from torch_rope._core.compat import is_eager
from torch_rope._core.inputs import by_axis, check_mask, check_positions, count_real, resolve_positions
from torch_rope._core.packing import document_bounds, document_ids, document_positions
from torch_rope.attention.cache import KVCache
from torch_rope.attention.visibility import Visibility
from torch_rope.encodings import PositionEncoding


@dataclass
class Tokens:
    """A call's input as (batch, seq, dim), which is one row when packed. Token i is at positions[i] + offset."""

    x: Tensor
    positions: Tensor | None
    offset: int
    real: Tensor | None  # (batch, cached + seq)
    documents: Tensor | None  # (1, seq)
    cache: KVCache | None

    def with_cache(
        self, new: list[Tensor], q: Tensor, encoding: PositionEncoding, causal: bool, window: int | None
    ) -> tuple[list[Tensor], Visibility, Tensor | None]:
        """`new` after the cached tokens, what may be seen of them, and their positions."""
        batch, seq, _ = self.x.shape
        positions = None
        if encoding.acts_on_scores or encoding.reads_length:
            positions = resolve_positions(
                self.positions, self.offset, batch, seq, q.device, encoding.num_axes
            )
        real = self.real
        if self.cache is not None:
            if positions is not None:
                new = [*new, self.cache.promote_last(_as_held(positions, batch, encoding.num_axes))]
            recorded = torch.is_grad_enabled() and any(
                x.requires_grad for x in (q, *new, *encoding.parameters())
            )
            new = self.cache.append(new, Visibility(causal, window, real).reach(trailing=True), recorded)
            self.cache.real = real
            if positions is not None:
                positions = _from_held(new.pop())
            if real is not None:
                real = real.narrow(1, real.shape[1] - new[0].shape[2], new[0].shape[2])
        if positions is None:
            return new, Visibility(causal, window, real, self.documents), None
        first_axis = positions if positions.ndim == 2 else positions[0 if positions.ndim == 3 else None]
        return new, Visibility(causal, window, real, self.documents, first_axis), positions


def _as_held(positions: Tensor, batch: int, axes: int) -> Tensor:
    """As (batch, axes, seq, 1), so that the cache can treat them like keys."""
    seq = positions.shape[-1]
    if positions.ndim == 3:
        return positions.transpose(0, 1).unsqueeze(-1).expand(batch, axes, seq, 1)
    return positions.view(*positions.shape[:-1], 1, seq, 1).expand(batch, axes, seq, 1)


def _from_held(held: Tensor) -> Tensor:
    batch, axes, keys, _ = held.shape
    return held.view(batch, keys) if axes == 1 else held[..., 0].transpose(0, 1)


def locate(
    x: Tensor,
    dim: int,
    positions: Tensor | None,
    attention_mask: Tensor | None,
    cu_seqlens: Tensor | None,
    cache: KVCache | None,
    num_axes: int,
) -> Tokens:
    packed = cu_seqlens is not None
    if not isinstance(x, Tensor) or x.ndim not in (3, 3 - packed) or x.shape[-1] != dim:
        raise ValueError(
            f"x is {describe(x)}; expected (batch, seq, {dim}), or (tokens, {dim}) with cu_seqlens"
        )
    if cache is not None and (packed or not isinstance(cache, KVCache)):
        raise ValueError(
            "cache must be a KVCache, and does not go with cu_seqlens; pad the prompts to decode them"
        )
    x = x if x.ndim == 3 else x[None]
    batch, seq, _ = x.shape
    cached = 0 if cache is None else cache.length
    if positions is not None:
        check_positions(positions, batch, seq, num_axes)
    real = _real(attention_mask, cache, batch, cached, seq, x.device)
    if cu_seqlens is None:
        if positions is None and real is not None:
            counted = count_real(real if attention_mask is None else attention_mask)
            positions = (counted if cache is None else counted.narrow(1, cached, seq)).to(x.device)
        return Tokens(x, positions, cached if positions is None else 0, real, None, cache)

    bounds, total = document_bounds(cu_seqlens, batch * seq)
    if is_eager() and bounds.shape[0] == 2 and batch == 1:  # one document is a row like any other
        return locate(x, dim, positions, attention_mask, None, None, num_axes)
    bounds = bounds if bounds.device == x.device else bounds.to(x.device)
    documents = document_ids(bounds, total)
    real = None if real is None else real.reshape(1, total)
    if positions is not None:
        positions = by_axis(positions).expand(num_axes, batch, seq).reshape(num_axes, 1, total)
        positions = positions if num_axes > 1 else positions[0]
    elif real is None:
        positions = document_positions(bounds, total)
    else:
        before = torch.nn.functional.pad(real[0].cumsum(0), (1, 0))
        positions = (before[:-1] - before[bounds][documents]) * real
    return Tokens(x if batch == 1 else x.reshape(1, total, dim), positions, 0, real, documents[None], None)


def _real(
    attention_mask: Tensor | None,
    cache: KVCache | None,
    batch: int,
    cached: int,
    seq: int,
    device: torch.device,
) -> Tensor | None:
    if attention_mask is None:
        if cache is None or cache.real is None:
            return None
        return torch.nn.functional.pad(cache.real, (0, seq), value=True)  # earlier padding stays hidden
    hides_some = check_mask(attention_mask)
    if attention_mask.shape != (batch, cached + seq):
        raise ValueError(
            f"attention_mask has shape {tuple(attention_mask.shape)}; "
            f"expected (batch, cached + seq) = ({batch}, {cached} + {seq})"
        )
    return attention_mask.to(device, torch.bool, copy=cache is not None) if hides_some else None


def sequence_lengths(positions: Tensor, seen: Visibility) -> Tensor:
    """The largest real position + 1 of each row, (batch, 1), or of each token's document, (1, keys)."""
    ends = positions.amax(0) + 1
    if seen.key_padding_mask is not None:
        ends = ends.where(seen.key_padding_mask, 1)
    if seen.documents is None:
        return ends.amax(-1, keepdim=True) if ends.shape[-1] else ends
    # Empty documents leave gaps in the ids, so number the documents again.
    index = (seen.documents.diff(prepend=seen.documents[:, :1]) != 0).cumsum(-1)
    return ends.scatter_reduce(1, index, ends, "amax", include_self=False).gather(1, index)


def encode_with_lengths(
    encoding: PositionEncoding, q: Tensor, k: Tensor, positions: Tensor | None, seen: Visibility
) -> tuple[Tensor, Tensor]:
    """Under a length-dependent rule, queries and all keys share the frequencies of the present length."""
    assert positions is not None
    positions = by_axis(positions)
    length, queries = sequence_lengths(positions, seen), q.shape[2]
    q_positions = positions.narrow(-1, positions.shape[-1] - queries, queries)
    return encoding.encode_with_length(q, q_positions, length), encoding.encode_with_length(
        k, positions, length
    )
