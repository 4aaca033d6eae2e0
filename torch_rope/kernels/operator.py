"""The kernels as one registered operator, which is how torch.compile calls them."""

import torch
from torch import Tensor

from torch_rope.angles import Angles, Phases, Rows, Spectrum, compute_dtype
from torch_rope.kernels.call import Fused, Geometry, Norm, Rotation
from torch_rope.kernels.replay import run_into_new

library = torch.library.Library("torch_rope", "DEF")
library.define(
    "rotate(Tensor[] sources, Tensor[] angles, Tensor[] weights, Tensor[] norm_inputs, SymInt offset, "
    "int[] settings, float[] numbers, str? backend) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)


def run_traced(
    q: Tensor, k: Tensor | None, angles: Angles, rotation: Rotation, fused: Fused | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Rotated q and k, and the norm weights' gradients of a fused backward pass."""
    geometry, seq_dim, backend, inverse, _ = rotation
    if isinstance(angles, Rows):
        tensors, offset, factor = list(angles), 0, 1.0
    else:
        tensors = [angles.spectrum.frequencies(q.device), *angles.tensors()]
        offset, factor = angles.offset, angles.spectrum.factor
    results = torch.ops.torch_rope.rotate.default(
        [q] if k is None else [q, k],
        tensors,
        [] if fused is None else [fused.q.weight, fused.k.weight],
        [] if fused is None or fused.inputs is None else list(fused.inputs),
        offset,
        [int(value) for value in (*geometry[:4], seq_dim, inverse, isinstance(angles, Rows))],
        [factor] if fused is None else [factor, fused.q.eps, fused.k.eps],
        backend,
    )
    backward = fused is not None and fused.inputs is not None
    return results[0], None if k is None else results[1], results[-1] if backward else None


class _GraphSpectrum(Spectrum):
    """Frequencies that the graph owns. Nothing is cached, since the graph may own the allocator too."""

    def __init__(self, frequencies: Tensor, factor: float) -> None:
        self.shape, self.factor, self.key = tuple(frequencies.shape), factor, None
        self._frequencies = frequencies.contiguous()
        self.cpu_address = self._frequencies.data_ptr()

    def resident(self, device: torch.device) -> Tensor:
        return self._frequencies

    frequencies = resident


def _rotate(
    sources: list[Tensor],
    tensors: list[Tensor],
    weights: list[Tensor],
    norm_inputs: list[Tensor],
    offset: int,
    settings: list[int],
    numbers: list[float],
    backend: str | None,
) -> list[Tensor]:
    head_dim, rotary_dim, start, interleaved, seq_dim, inverse, given_rows = settings
    rotation = Rotation(
        Geometry(head_dim, rotary_dim, start, bool(interleaved)), seq_dim, backend, bool(inverse)
    )
    angles: Angles
    if given_rows:
        angles = Rows(*tensors)
    else:
        angles = Phases(_GraphSpectrum(tensors[0], numbers[0]), tensors[1] if tensors[1:] else None, offset)
    fused = None
    if weights:
        inputs = (norm_inputs[0], norm_inputs[1]) if norm_inputs else None
        fused = Fused(Norm(weights[0], numbers[1]), Norm(weights[1], numbers[2]), inputs)
    results = run_into_new(sources[0], sources[1] if sources[1:] else None, angles, rotation, fused)
    return [x for x in results if x is not None]


def _fake_rotate(
    sources: list[Tensor], tensors: list[Tensor], weights: list[Tensor], norm_inputs: list[Tensor], *_: object
) -> list[Tensor]:
    q = sources[0]
    weight_grads = [q.new_empty(2, q.shape[-1], dtype=compute_dtype(q.dtype))] if norm_inputs else []
    return [torch.empty_like(x) for x in sources] + weight_grads


library.impl("rotate", _rotate, "CompositeExplicitAutograd")
library.impl("rotate", _fake_rotate, "Meta")
