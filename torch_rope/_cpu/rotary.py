"""The Numba backend: turns tensors into the kernel's records and starts it."""

import ctypes
import math
import platform
from functools import cache
from typing import Any

import torch
from numba.core.registry import cpu_target
from torch import Tensor

from torch_rope._core.angles import CosSin, PositionAngles, compute_dtype, with_heads
from torch_rope._cpu import rotary_kernel
from torch_rope._cpu.intrinsics import flatten, packer
from torch_rope._cpu.rotary_kernel import Job, Layout, NormJob, Side, Strides
from torch_rope._cpu.rotary_math import Variant
from torch_rope._cpu.threads import (
    ELEMENTS_PER_THREAD,
    FRESH_MAPPING_BYTES,
    as_function,
    available_threads,
    prefer_huge_pages,
    run_on_threads,
)
from torch_rope.rotation.call import Example, Fused, Launch, angle_strides, broadcast_strides

_ANGLES_WORTH_A_TABLE = 2048  # fewer are computed sooner than the table is found


def obstacle(x: Tensor) -> str | None:
    if not x.is_cpu:
        return f"the tensor is on {x.device}, not on the CPU"
    if x.dtype is torch.float16 and not _converts_float16():
        return "this processor has no float16 conversions"
    return None


@cache
def _converts_float16() -> bool:
    features = cpu_target.target_context.codegen().magic_tuple()[2]
    return platform.machine().lower() in ("aarch64", "arm64") or "+f16c" in features


def prepare(example: Example) -> Launch:
    sample, angles, fused = example.sources[0], example.angles, example.fused
    batch, _, seq, head_dim = sample.shape
    device, wide = sample.device, compute_dtype(sample.dtype)
    num_axes = angles.inv_freq.shape[0] if isinstance(angles, PositionAngles) else 0
    weight_dtype = None if fused is None else fused.q.weight.dtype
    geometry, inverse = example.rotation.geometry, example.rotation.inverse
    variant = Variant(sample.dtype, geometry, inverse, weight_dtype, num_axes)
    kernel = rotary_kernel.compile_kernel(variant)
    run_here = as_function(kernel.address)

    most_threads = sum(x.numel() for x in example.sources) // ELEMENTS_PER_THREAD
    # Long tiles give long runs of memory, and their count is a multiple of the threads, so that all finish together.
    team = max(min(torch.get_num_threads(), most_threads), 1)
    tiles = -(-seq // rotary_kernel.largest_tile(variant))
    tiles += -tiles % (team // math.gcd(team, batch))
    tile = -(-seq // tiles)
    layout = _layout(example, tile)
    packed_layout = ctypes.create_string_buffer(packer(layout)(*flatten(layout)))
    items = batch * -(-seq // tile)
    fractional = any(x.is_floating_point() for x in angles.tensors())
    many_angles = seq * max(geometry.rotary_dim // 2, 32) >= _ANGLES_WORTH_A_TABLE
    uses_table = many_angles and not fractional and layout.angle_strides.head == 0
    row_bytes = geometry.rotary_dim * wide.itemsize
    large = max(x.nbytes for x in example.targets) >= FRESH_MAPPING_BYTES

    layout_address = ctypes.addressof(packed_layout)

    def launch(
        q: Tensor, k: Tensor, q_out: Tensor, k_out: Tensor, angles: Any, fused: Fused | None
    ) -> Tensor | None:
        cos = sin = table_rows = positions = offset = frequencies = 0
        if num_axes:
            inv_freq, given, offset = angles
            frequencies = inv_freq.cpu_address
            if given is not None:
                positions = given.data_ptr()
            if uses_table and (table := inv_freq.table(offset, seq, device, wide)) is not None:
                cos, table_rows = table.data_ptr(), table.nbytes // row_bytes
        else:
            cos, sin = angles.cos.data_ptr(), angles.sin.data_ptr()
        if large and q_out is not q:
            prefer_huge_pages(q_out)
            prefer_huge_pages(k_out)
        threads = min(available_threads(), most_threads) if most_threads > 1 else 1
        job = _pack_job(
            layout_address,
            threads > 1,
            q.data_ptr(),
            k.data_ptr(),
            q_out.data_ptr(),
            k_out.data_ptr(),
            cos,
            sin,
            table_rows,
            positions,
            offset,
            frequencies,
        )
        weight_grads = None
        if fused is not None:
            backward = [0, 0, 0]
            if fused.inputs is not None:
                weight_grads = q.new_zeros(items, 2, head_dim, dtype=wide)
                backward = [x.data_ptr() for x in (*fused.inputs, weight_grads)]
            job += _pack_norms(fused.q.weight.data_ptr(), fused.k.weight.data_ptr(), *backward)
        if threads > 1:
            run_on_threads(kernel.address, job, threads)
        else:
            run_here(job)
        return None if weight_grads is None else weight_grads.sum(0)

    launch.layout = packed_layout  # type: ignore[attr-defined]  # keeps its address valid
    return launch


def _layout(example: Example, tile: int) -> Layout:
    angles, fused = example.angles, example.fused
    row_heads, kind, factor = 1, 0, 1.0
    if isinstance(angles, CosSin):
        row_heads = with_heads(angles.cos).shape[1]
    else:
        factor = angles.inv_freq.factor
        if angles.positions is not None:
            kind = rotary_kernel.POSITION_KINDS[angles.positions.dtype]
    itemsize = max((x.itemsize for x in angles.tensors()), default=0)

    def side(index: int) -> Side:
        tensors = example.sources[index], example.targets[index], example.norm_inputs[index]
        heads = tensors[0].shape[1]
        eps = 0.0 if fused is None else float((fused.q, fused.k)[index].eps)
        strides = (_in_bytes(broadcast_strides(x), x.itemsize) for x in tensors)
        return Side(heads, heads // row_heads if row_heads > 1 else 0, eps, *strides)

    batch, _, seq, _ = example.sources[0].shape
    return Layout(
        batch, seq, tile, kind, float(factor), _in_bytes(angle_strides(angles), itemsize), (side(0), side(1))
    )


def _in_bytes(strides: list[int], itemsize: int) -> Strides:
    return Strides(*(stride * itemsize for stride in strides[:3]))


_pack_job, _pack_norms = packer(Job()), packer(NormJob())
