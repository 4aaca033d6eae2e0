"""Compares a kernel with torch on a small input, before it is trusted with a user's."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_rope._core.angles import Angles, CosSin, PositionAngles, with_heads
from torch_rope._core.precision import compute_dtype
from torch_rope.rotation import torch_backend
from torch_rope.rotation.call import Call, Launch, QKNorm

_BATCH, _SEQ = 2, 3
_FAR = 2**20  # where float32 angles would be visibly wrong


@torch.no_grad()
def check_kernel(call: Call, prepare: Callable[[Call], Launch]) -> None:
    """Raise unless `prepare` agrees with torch on a call like this one, but with a few tokens."""
    small = _shrink(call)
    results = []
    for launch in (prepare(small), torch_backend.prepare(small)):
        outputs = [torch.full_like(x, torch.nan) for x in small.targets]
        weight_grads = launch(*small.sources, outputs[0], outputs[1], small.angles, small.norm)
        results.append(outputs if weight_grads is None else [*outputs, weight_grads])
    tolerance = max(4 * torch.finfo(call.sources[0].dtype).eps, 1e-4)
    for actual, expected in zip(*results, strict=True):
        if not torch.allclose(actual, expected, rtol=tolerance, atol=tolerance):
            error = (actual - expected).abs().max().item()
            raise RuntimeError(f"it differs from torch by {error:.3g} on a small input")


def _shrink(call: Call) -> Call:
    generator, device = (
        torch.Generator().manual_seed(0),
        call.sources[0].device,
    )  # the user's stream stays as it is

    def random(dtype: torch.dtype, *shape: int, scale: float = 1.0) -> Tensor:
        return (torch.rand(shape, generator=generator, device="cpu").mul(2 * scale) - scale).to(device, dtype)

    def like_qk() -> tuple[Tensor, Tensor]:
        q, k = (random(x.dtype, _BATCH, x.shape[1], _SEQ, x.shape[3]) for x in call.sources)
        return q, k

    angles: Angles
    if isinstance(call.angles, CosSin):
        _, heads, _, pairs = with_heads(call.angles.cos).shape
        angles = CosSin(
            *(random(compute_dtype(call.sources[0].dtype), _BATCH, heads, _SEQ, pairs) for _ in "cs")
        )
    else:
        inv_freq, given, _ = call.angles
        positions = None if given is None else random(given.dtype, inv_freq.shape[0], _BATCH, _SEQ, scale=100)
        angles = PositionAngles(inv_freq, positions, _FAR)
    norm, norm_inputs = call.norm, like_qk()
    if norm is not None:
        q_weight, k_weight = (
            random(weight.dtype, *weight.shape) for weight in (norm.q_weight, norm.k_weight)
        )
        norm = QKNorm(
            q_weight, k_weight, norm.q_eps, norm.k_eps, *(() if norm.q_input is None else norm_inputs)
        )
    return Call(call.rotation._replace(seq_dim=2), like_qk(), like_qk(), norm_inputs, angles, norm)
