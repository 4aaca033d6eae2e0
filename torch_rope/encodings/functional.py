"""The rotation as a function of ready-made cos and sin."""

from torch import Tensor

from torch_rope._core.angles import CosSin
from torch_rope._core.checks import summarize
from torch_rope._core.geometry import check_geometry
from torch_rope.rotation import batch_and_seq, rotate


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
    """Rotate a tensor by ready-made cos and sin. Gradients reach all three.

    Args:
        x: (batch, heads, seq, head_dim).
        cos: One value for each pair: (seq, pairs), (batch, seq, pairs) or (batch, heads, seq, pairs).
        sin: Shaped like `cos`.
        rotary_dim: How many channels rotate. By default, all from `rotary_start` on.
        interleaved: True pairs neighbouring channels. The default pairs the two halves.
        seq_dim: 1 takes (batch, seq, heads, head_dim), and 0 takes (tokens, heads, head_dim).
        inplace: Overwrite `x`.
        rotary_start: The first channel that rotates.

    Examples:
        >>> import torch
        >>> angle = torch.tensor([[torch.pi / 2]])
        >>> apply_rotary(torch.tensor([[[[2.0, 0.0]]]]), angle.cos(), angle.sin()).round().abs().flatten()
        tensor([0., 2.])
    """
    batch_and_seq(x, seq_dim, "x")
    if not (isinstance(cos, Tensor) and isinstance(sin, Tensor)):
        raise TypeError(f"cos is {summarize(cos)} and sin is {summarize(sin)}; expected two tensors")
    geometry = check_geometry(int(x.shape[-1]), rotary_dim, rotary_start, interleaved)
    return rotate(x, None, CosSin(cos, sin), geometry, seq_dim, inplace)[0]
