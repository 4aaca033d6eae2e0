"""Runs a backend on real tensors. Checks and planning happen once for each set of shapes and strides."""

from collections.abc import Hashable
from functools import partial

import torch
from torch import Tensor

from torch_rope._core.angles import Angles
from torch_rope.rotation import backends
from torch_rope.rotation.call import Example, Fused, Launch, Norm, Rotation, check_call, heads_first

_MAX_PLANS = 4096
_plans: dict[Hashable, Launch] = {}


def run(
    q: Tensor,
    k: Tensor | None,
    q_out: Tensor,
    k_out: Tensor | None,
    angles: Angles,
    rotation: Rotation,
    fused: Fused | None,
) -> Tensor | None:
    """Rotate q, and k if given, into their outputs, without autograd. An output may be its own input."""
    launch = launch_for(q, k, q_out, k_out, angles, rotation, fused)
    if k is None or k_out is None:
        k, k_out = q, q_out
    return launch(q, k, q_out, k_out, angles, fused)


def launch_for(
    q: Tensor,
    k: Tensor | None,
    q_out: Tensor,
    k_out: Tensor | None,
    angles: Angles,
    rotation: Rotation,
    fused: Fused | None,
) -> Launch:
    """Where k is None, the launch takes q and its output twice, and rotates them once."""
    alone = k is None
    if k is None or k_out is None:
        k, k_out = q, q_out
    key = (
        (q.shape, q.stride(), q.dtype, q.device, q_out.stride()),
        alone or (k.shape, k.stride(), k.dtype, k.device, k_out.stride()),
        angles.signature(),
        rotation,
        fused and _signature(fused),
    )
    launch = _plans.get(key)
    if launch is None:
        check_call(q, None if alone else k, angles, rotation, fused and (fused.q, fused.k))
        launch = _plan((q, k), (q_out, k_out), angles, rotation, fused, alone)
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        _plans[key] = launch
    return launch


def _signature(fused: Fused) -> Hashable:
    (q, q_eps), (k, k_eps), inputs = fused
    return (
        (q.shape, q.stride(), q.dtype, q.device, q_eps),
        (k.shape, k.stride(), k.dtype, k.device, k_eps),
        inputs and (inputs[0].stride(), inputs[1].stride()),
    )


def _plan(
    sources: tuple[Tensor, Tensor],
    targets: tuple[Tensor, Tensor],
    angles: Angles,
    rotation: Rotation,
    fused: Fused | None,
    alone: bool,
) -> Launch:
    backend = backends.choose(sources[0], rotation.backend)
    norm_inputs = (fused and fused.inputs) or sources
    if sources[0].numel() == sources[1].numel() == 0:
        backend = "torch"
    if backend != "torch":
        weights = (fused.q.weight, fused.k.weight) if fused else ()
        gapped = any(x.stride(-1) != 1 for x in (*sources, *targets, *norm_inputs, *weights))
        if gapped or angles.prepare(sources[0]) is not angles:
            return partial(_run_on_copies, rotation=rotation, alone=alone)

    def views(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        q, k = heads_first(q, rotation.seq_dim), heads_first(k, rotation.seq_dim)
        return q, k[:, :0] if alone else k

    example = Example(rotation, views(*sources), views(*targets), views(*norm_inputs), angles, fused)
    launch: Launch = backends.load(backend).prepare(example)
    return launch


def _run_on_copies(
    q: Tensor,
    k: Tensor,
    q_out: Tensor,
    k_out: Tensor,
    angles: Angles,
    fused: Fused | None,
    *,
    rotation: Rotation,
    alone: bool,
) -> Tensor | None:
    """Kernels need neighbouring channels side by side, and angles in their own dtypes."""
    outputs = [q_out] if alone else [q_out, k_out]
    targets = [out if out.stride(-1) == 1 else out.new_empty(out.shape) for out in outputs]
    sources = [
        x if x.stride(-1) == 1 else target.copy_(x) for x, target in zip((q, k), targets, strict=False)
    ]
    if fused is not None:
        q_norm, k_norm = (Norm(_gapless(norm.weight), norm.eps) for norm in (fused.q, fused.k))
        fused = Fused(q_norm, k_norm, fused.inputs and (_gapless(fused.inputs[0]), _gapless(fused.inputs[1])))
    second = None if alone else sources[1]
    weight_grads = run(sources[0], second, targets[0], targets[-1], angles.prepare(q), rotation, fused)
    for out, target in zip(outputs, targets, strict=True):
        if out is not target:
            out.copy_(target)
    return weight_grads


def _gapless(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)
