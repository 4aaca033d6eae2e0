"""The Triton backend, for CUDA and ROCm: chooses the tiles and launches the kernel."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_rope._core.angles import Angles, CosSin, with_heads
from torch_rope._core.precision import compute_dtype
from torch_rope.rotation.call import Call, Launch, QKNorm, angle_strides, broadcast_strides
from torch_rope.rotation.triton_kernel import rotate_kernel

_INTERPRETED = not isinstance(rotate_kernel, triton.JITFunction)
_MAX_HEAD_DIM = 1024
_PAIRS_PER_TILE = 1024  # 16 bytes of a half type for each thread of four warps
_MAX_HEAD_BLOCKS = 16  # the walk over heads is unrolled


def unsupported(x: Tensor) -> str | None:
    if x.shape[-1] > _MAX_HEAD_DIM:
        return f"heads are {x.shape[-1]} dtype, and its limit is {_MAX_HEAD_DIM}"
    if not x.is_cuda:
        if x.is_cpu and _INTERPRETED:
            return None
        return f"the tensor is on {x.device}, not on a GPU (TRITON_INTERPRET=1 runs it on the CPU, slowly)"
    oldest = 8 if x.dtype is torch.bfloat16 else 7
    if not torch.version.hip and torch.cuda.get_device_capability(x.device)[0] < oldest:
        return f"Triton needs compute capability {oldest}.0 for {x.dtype}"
    return None


def prepare(call: Call) -> Launch:
    sample = call.sources[0]
    batch, _, seq, head_dim = sample.shape
    device, dtype = sample.device, compute_dtype(sample.dtype)
    numbers, constants = _arguments(call)
    programs = triton.cdiv(batch * seq, constants["BLOCK_TOKENS"])
    start, fixed = rotate_kernel[(programs,)], (*numbers, *constants.values())
    # A side with no heads writes no gradient.
    new_grads = torch.zeros if 0 in (constants["Q_HEADS"], constants["K_HEADS"]) else torch.empty
    index = device.index if sample.is_cuda else -1

    def launch(
        q: Tensor, k: Tensor, q_out: Tensor, k_out: Tensor, angles: Angles, norm: QKNorm | None
    ) -> Tensor | None:
        norms: tuple[Tensor | None, ...] = (None,) * 5
        weight_grads = None
        if norm is not None:
            if norm.q_input is not None:
                weight_grads = new_grads(programs, 2, head_dim, dtype=dtype, device=device)
            norms = (norm.q_input, norm.k_input, norm.q_weight, norm.k_weight, weight_grads)
        turns: tuple[Any, ...]
        if isinstance(angles, CosSin):
            turns = (*angles, None, None, 0)
        else:
            turns = (None, None, angles.inv_freq.resident(device), angles.positions, angles.offset)
        with torch.cuda.device(index):  # Triton launches on the current device's current stream
            start(q, k, q_out, k_out, *norms, *turns, *fixed)
        return None if weight_grads is None else weight_grads.sum(0)

    return launch


def _arguments(call: Call) -> tuple[list[int], dict[str, Any]]:
    """The kernel's run-time numbers and its constants, in its order. No constant depends on batch or length."""
    angles, norm = call.angles, call.norm
    head_dim, rotary_dim, start, interleaved = call.rotation.geometry
    batch, _, seq, _ = call.sources[0].shape
    tensors = (*call.sources, *call.targets, *call.norm_inputs)
    strides, align = _factored([stride for x in tensors for stride in broadcast_strides(x)[:3]], head_dim)
    given = isinstance(angles, CosSin)
    row_strides, row_align = _factored(angle_strides(angles), rotary_dim // 2 if given else 1)

    heads = [x.shape[1] for x in call.sources]
    block_pairs = triton.next_power_of_2(rotary_dim // 2)
    block_rest = triton.next_power_of_2(head_dim) if head_dim > rotary_dim else 1
    tile_rows = max(_PAIRS_PER_TILE // max(block_pairs, block_rest // 2), 1)
    block_heads = max(
        min(triton.next_power_of_2(min(count for count in heads if count)), tile_rows, 8),
        triton.next_power_of_2(triton.cdiv(max(heads), _MAX_HEAD_BLOCKS)),
    )
    return [batch * seq, seq, *strides, *row_strides], {
        "ALIGN": align,
        "ROW_ALIGN": row_align,
        "Q_HEADS": heads[0],
        "K_HEADS": heads[1],
        "Q_EPS": 0.0 if norm is None else float(norm.q_eps),
        "K_EPS": 0.0 if norm is None else float(norm.k_eps),
        "AXES": 1 if isinstance(angles, CosSin) else angles.inv_freq.shape[0],
        "FACTOR": 1.0 if isinstance(angles, CosSin) else float(angles.inv_freq.factor),
        "ROW_HEADS": with_heads(angles.cos).shape[1] if isinstance(angles, CosSin) else 1,
        "INVERSE": call.rotation.inverse,
        "HEAD_DIM": head_dim,
        "PAIRS": rotary_dim // 2,
        "START": start,
        "INTERLEAVED": interleaved,
        "BLOCK_TOKENS": max(tile_rows // block_heads, 1),
        "BLOCK_HEADS": block_heads,
        "BLOCK_PAIRS": block_pairs,
        "BLOCK_REST": block_rest,
        "WIDE": tl.float64 if call.sources[0].dtype is torch.float64 else tl.float32,
    }


def _factored(strides: list[int], width: int) -> tuple[list[int], int]:
    """The strides divided by their common power of two, and that power."""
    align = math.gcd(8, width, *strides)
    return [stride // align for stride in strides], align
