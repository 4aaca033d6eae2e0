"""The rotation as a function of ready-made cos and sin."""

from torch import Tensor

from torch_rope._core.angles import CosSin
from torch_rope._core.checks import check_int, describe
from torch_rope.encodings.base import MAX_HEAD_DIM
from torch_rope.rotation import Geometry, batch_and_seq, rotate


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    seq_dim: int = -2,
    inplace: bool = False,
    rotary_start: int = 0,
) -> Tensor:
    """Rotate `x` by ready rows: (seq, pairs) or (batch, seq, pairs), with one value per pair.

    >>> import torch
    >>> angle = torch.tensor([[torch.pi / 2]])
    >>> apply_rotary(torch.tensor([[[[2.0, 0.0]]]]), angle.cos(), angle.sin()).round().abs().flatten()
    tensor([0., 2.])
    """
    batch_and_seq(x, seq_dim, "x")
    if not (isinstance(cos, Tensor) and isinstance(sin, Tensor)):
        raise TypeError(f"cos is {describe(cos)} and sin is {describe(sin)}; expected two tensors")
    geometry = check_geometry(int(x.shape[-1]), rotary_dim, rotary_start, interleaved)
    return rotate(x, None, CosSin(cos, sin), geometry, seq_dim, inplace)[0]


def check_geometry(head_dim: int, rotary_dim: int | None, start: int, interleaved: bool) -> Geometry:
    head_dim = check_int("head_dim", head_dim, 2, MAX_HEAD_DIM)
    start = check_int("rotary_start", start, 0, head_dim - 2)
    width = head_dim - start if rotary_dim is None else check_int("rotary_dim", rotary_dim, 2)
    if width % 2 or start + width > head_dim:
        raise ValueError(
            f"rotary_dim={width} must be even, since channels rotate in pairs, and fit in head_dim={head_dim} "
            f"from rotary_start={start}; pass rotary_dim={min(width, head_dim - start) // 2 * 2}"
        )
    if interleaved not in (True, False):
        raise TypeError(f"interleaved={interleaved!r} must be True or False")
    return Geometry(head_dim, width, start, bool(interleaved))
