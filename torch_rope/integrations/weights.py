"""Convert query and key weights between the two ways of pairing channels."""

import torch
from einops import rearrange
from torch import Tensor

from torch_rope._core.checks import check_int
from torch_rope._core.geometry import check_geometry


def convert_pairing(
    weight: Tensor,
    head_dim: int,
    *,
    to_interleaved: bool,
    rotary_dim: int | None = None,
    rotary_start: int = 0,
    dim: int = 0,
) -> Tensor:
    """Reorder the channels of every head, so that the other pairing gives the same attention scores.

    Apply it to all that is laid out by q or k channel: the weights and biases of both projections, and the
    weights of norms between them and the rotation. Split a fused QKV weight first.

    Args:
        weight: A tensor with any number of whole heads along `dim`, such as (heads * head_dim, hidden).
        head_dim: The number of channels in a head.
        to_interleaved: True goes from split halves to adjacent pairs, and False goes back.
        rotary_dim: How many channels of a head rotate. The default is all from `rotary_start` on.
        rotary_start: The first channel that rotates.
        dim: The axis of the channels. A transposed weight, such as GPT-2's, has them on axis 1.

    Returns:
        A new tensor of the same shape.

    Examples:
        >>> convert_pairing(torch.arange(6), head_dim=6, rotary_dim=4, to_interleaved=True).tolist()
        [0, 2, 1, 3, 4, 5]
    """
    rotary_dim = check_geometry(head_dim, rotary_dim, rotary_start, bool(to_interleaved)).rotary_dim
    check_int("dim", dim, minimum=-weight.ndim, maximum=weight.ndim - 1)
    if weight.shape[dim] % head_dim:
        raise ValueError(
            f"weight of shape {tuple(weight.shape)} has {weight.shape[dim]} channels on dim={dim}, which "
            f"must be whole heads of head_dim={head_dim}; check both arguments"
        )
    order = torch.arange(weight.shape[dim], device=weight.device).view(-1, head_dim)
    rotating = slice(rotary_start, rotary_start + rotary_dim)
    split, adjacent = "head (half pair)", "head (pair half)"
    pattern = f"{split} -> {adjacent}" if to_interleaved else f"{adjacent} -> {split}"
    order[:, rotating] = rearrange(order[:, rotating].clone(), pattern, half=2)
    return weight.index_select(dim, order.flatten())
