"""The torch backend in eager mode: the definition, applied in pieces that stay in the CPU's cache."""

import torch
from torch import Tensor

from torch_rope._core.angles import Angles, CosSin, PositionAngles, compute_dtype
from torch_rope.rotation import reference
from torch_rope.rotation.call import Example, Fused, Geometry, Launch, Norm, heads_first

_PIECE_ELEMENTS = 2**19


def obstacle(x: Tensor) -> str | None:
    return None


def prepare(example: Example) -> Launch:
    geometry, seq_dim, _, inverse, _ = example.rotation
    batch, _, seq, head_dim = example.sources[0].shape
    heads = [x.shape[1] for x in example.sources]
    on_cpu = example.sources[0].is_cpu
    steps = [
        max(_PIECE_ELEMENTS // max(batch * count * head_dim, 1), 1) if on_cpu else seq for count in heads
    ]
    at_once = min(steps) >= seq and seq_dim in (2, -2) and isinstance(example.angles, PositionAngles)

    def launch(
        q: Tensor, k: Tensor, q_out: Tensor, k_out: Tensor, angles: Angles, fused: Fused | None
    ) -> Tensor | None:
        rows = angles.rows(q, seq)
        if inverse:
            rows = CosSin(rows.cos, -rows.sin)
        if at_once and fused is None:
            _rotate_into(q_out, q, *rows, geometry, None)
            if heads[1]:
                _rotate_into(k_out, k, *rows, geometry, None)
            return None
        weight_grads = rows.cos.new_zeros(2, head_dim) if fused and fused.inputs else None
        for side, (source, target) in enumerate(((q, q_out), (k, k_out))):
            if heads[side] == 0:
                continue
            norm = None if fused is None else (fused.q, fused.k)[side]
            whole = [
                *reference.for_heads(rows, heads[side]),
                heads_first(source, seq_dim),
                heads_first(target, seq_dim),
            ]
            if fused and fused.inputs:
                whole.append(heads_first(fused.inputs[side], seq_dim))
            step = steps[side]
            pieces = zip(*(x.split(step, -2) for x in whole), strict=True) if step < seq else [whole]
            for cos, sin, x, out, *norm_input in pieces:
                if norm is None or weight_grads is None:
                    _rotate_into(out, x, cos, sin, geometry, norm)
                else:
                    grad = reference.rotate(x.to(cos.dtype), CosSin(cos, sin), geometry)
                    grad, weight_grad = reference.norm_gradients(grad, norm_input[0], norm)
                    out.copy_(grad)
                    weight_grads[side] += weight_grad
        return weight_grads

    return launch


def _rotate_into(
    out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, geometry: Geometry, norm: Norm | None
) -> None:
    narrow = x.dtype is not compute_dtype(x.dtype)
    x = reference.normalize(x.float() if narrow else x, norm)
    wide = torch.empty_like(x) if narrow or out.data_ptr() == x.data_ptr() else out
    if geometry.rotary_dim != geometry.head_dim:
        wide.copy_(x)
    if (
        geometry.interleaved
        and x.is_cpu
        and _has_aligned_pairs(x, geometry)
        and _has_aligned_pairs(wide, geometry)
    ):
        # The same turn as one complex product, since torch does not vectorise loops over every other channel.
        turns = torch.complex(cos, sin)
        source, target = (reference.rotating_part(side, geometry).view(turns.dtype) for side in (x, wide))
        torch.mul(source, turns, out=target)
    else:
        reference.turn(*reference.pairs_of(x, geometry), cos, sin, out=reference.pairs_of(wide, geometry))
    if wide is not out:
        out.copy_(wide)


def _has_aligned_pairs(x: Tensor, geometry: Geometry) -> bool:
    batch, head, token, channel = x.stride()
    return channel == 1 and (batch | head | token | (int(x.storage_offset()) + geometry.start)) % 2 == 0
