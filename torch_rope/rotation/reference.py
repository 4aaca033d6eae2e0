"""The definition of the rotation, in plain torch. Every kernel is tested against it.

Tensors are (batch, heads, seq, head_dim), and rows broadcast to (batch, heads, seq, pairs).
"""

import torch
from torch import Tensor

from torch_rope._core.angles import CosSin
from torch_rope.rotation.call import Geometry, Norm


def turn(
    first: Tensor, second: Tensor, cos: Tensor, sin: Tensor, out: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """(first cos - second sin, first sin + second cos): each pair of channels turns in its own plane."""
    new_first, new_second = out or (None, None)
    return (
        torch.addcmul(torch.mul(first, cos, out=new_first), second, sin, value=-1, out=new_first),
        torch.addcmul(torch.mul(first, sin, out=new_second), second, cos, out=new_second),
    )


def rotating_part(x: Tensor, geometry: Geometry) -> Tensor:
    whole = geometry.rotary_dim == geometry.head_dim
    return x if whole else x.narrow(-1, geometry.start, geometry.rotary_dim)


def pairs_of(x: Tensor, geometry: Geometry) -> tuple[Tensor, Tensor]:
    """Views of the first and the second channel of every pair."""
    x = rotating_part(x, geometry)
    first, second = (x[..., 0::2], x[..., 1::2]) if geometry.interleaved else x.chunk(2, -1)
    return first, second


def rotate(x: Tensor, rows: CosSin, geometry: Geometry, norm: Norm | None = None) -> Tensor:
    """Normalise `x` if asked, rotate it in the dtype of the rows, and round once."""
    wide = normalize(x.to(rows.cos.dtype), norm)
    turned = turn(*pairs_of(wide, geometry), *for_heads(rows, x.shape[1]))
    pieces = (
        [torch.stack(turned, -1).reshape(*x.shape[:-1], geometry.rotary_dim)]
        if geometry.interleaved
        else list(turned)
    )
    if geometry.rotary_dim != geometry.head_dim:
        pieces = [wide[..., : geometry.start], *pieces, wide[..., geometry.start + geometry.rotary_dim :]]
    return (torch.cat(pieces, -1) if len(pieces) > 1 else pieces[0]).to(x.dtype)


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else x * _inverse_rms(x, norm) * norm.weight.to(x.dtype)


def for_heads(rows: CosSin, heads: int) -> CosSin:
    """Repeat per-head rows for each head of their group."""
    given = rows.cos.shape[1] if rows.cos.ndim == 4 else 1
    if given in (1, heads):
        return rows
    return CosSin(*(row.repeat_interleave(heads // given, 1) for row in rows))


def norm_gradients(grad: Tensor, x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """Gradients of `normalize` to `x` and to the weight, in the dtype of `grad`."""
    x = x.to(grad.dtype)
    inverse_rms = _inverse_rms(x, norm)
    unit, weighted = x * inverse_rms, grad * norm.weight.to(grad.dtype)
    grad_x = (weighted - unit * (weighted * unit).mean(-1, keepdim=True)) * inverse_rms
    return grad_x, (grad * unit).sum_to_size(x.shape[-1])


def _inverse_rms(x: Tensor, norm: Norm) -> Tensor:
    return torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps)
