"""The torch backend in eager mode: the definition, applied in pieces that stay in the CPU's cache."""

import torch
from torch import Tensor

from torch_rope.angles import Angles, Rows
from torch_rope.kernels import reference
from torch_rope.kernels.call import Example, Fused, Geometry, Launch, Norm, heads_first

_PIECE_ELEMENTS = 2**18


def obstacle(x: Tensor) -> str | None:
    return None


def prepare(example: Example) -> Launch:
    geometry, seq_dim, _, inverse = example.rotation
    batch, _, seq, head_dim = example.sources[0].shape
    heads = [x.shape[1] for x in example.sources]
    on_cpu = example.sources[0].is_cpu
    steps = [
        max(_PIECE_ELEMENTS // max(batch * count * head_dim, 1), 1) if on_cpu else seq for count in heads
    ]

    def launch(
        q: Tensor, k: Tensor, q_out: Tensor, k_out: Tensor, angles: Angles, fused: Fused | None
    ) -> Tensor | None:
        cos, sin = angles.rows(q, seq)
        rows = Rows(cos, -sin if inverse else sin)
        weight_grads = cos.new_zeros(2, head_dim) if fused and fused.inputs else None
        for side, (source, target) in enumerate(((q, q_out), (k, k_out))):
            if heads[side] == 0:
                continue
            norm = None if fused is None else (fused.q, fused.k)[side]
            inputs = [source, target, fused.inputs[side]] if fused and fused.inputs else [source, target]
            whole = [*reference.for_heads(rows, heads[side]), *(heads_first(x, seq_dim) for x in inputs)]
            pieces = (
                zip(*(x.split(steps[side], -2) for x in whole), strict=True) if steps[side] < seq else [whole]
            )
            for cos, sin, x, out, *norm_input in pieces:
                if norm is None or weight_grads is None:
                    _rotate_into(out, x, cos, sin, geometry, norm)
                else:
                    grad = reference.rotate(x.to(cos.dtype), Rows(cos, sin), geometry)
                    grad, weight_grad = reference.norm_gradients(grad, norm_input[0], norm)
                    out.copy_(grad)
                    weight_grads[side] += weight_grad
        return weight_grads

    return launch


def _rotate_into(
    out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, geometry: Geometry, norm: Norm | None
) -> None:
    x = reference.normalize(x.to(cos.dtype), norm)
    turned = reference.turn(*reference.pairs_of(x, geometry), cos, sin)
    if geometry.rotary_dim != geometry.head_dim:
        out.copy_(x)
    torch._foreach_copy_(reference.pairs_of(out, geometry), turned)
