"""A decode step's attention on the CPU, where torch's own takes three times as long as reading the cache."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from torch_rope._core.compat import are_plain, is_eager
from torch_rope._cpu.threads import ELEMENTS_PER_THREAD, as_function, available_threads, run_on_threads
from torch_rope.rotation.backends import numba_serves
from torch_rope.rotation.call import needs_grad

_MIN_KEYS = 128  # fewer are not worth compiling a kernel for
_MAX_GROUP = 8  # more queries for each key make it a matrix product
_MAX_WIDTH = 512
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def attend_one(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, with_totals: bool
) -> tuple[Tensor, Any] | None:
    """SDPA for (batch, heads, 1, width) queries, and if asked the logarithm of each softmax's denominator.

    None where the kernel cannot serve.
    """
    tensors = (q, k, v) if mask is None else (q, k, v, mask)
    if not (q.is_cpu and is_eager() and are_plain(tensors)) or needs_grad(tensors):
        return None
    (batch, kv_heads, keys, width), heads, dtype = k.shape, q.shape[1], q.dtype
    if keys < _MIN_KEYS or width > _MAX_WIDTH or not 0 < kv_heads <= heads <= _MAX_GROUP * kv_heads:
        return None
    if q.shape != (batch, heads, 1, width) or v.shape != k.shape or heads % kv_heads:
        return None
    if dtype not in _DTYPES or k.dtype is not dtype or v.dtype is not dtype:
        return None
    if not all(x.is_cpu for x in tensors) or not numba_serves(q):
        return None
    if mask is not None:
        mask = torch.where(mask, 0.0, -torch.inf) if mask.dtype is torch.bool else mask
        mask = mask.float().contiguous().expand(batch, heads, 1, keys)
    places = [(0, 0, 0, 0, 1) if x is None else (x.data_ptr(), *x.stride()) for x in (q, k, v, mask)]
    if any(place[-1] != 1 for place in places):
        return None
    out = q.new_empty(batch, heads, 1, width)
    log_totals = q.new_empty(batch, heads, 1, 1, dtype=torch.float32) if with_totals else None
    address, run_here, pack = _kernel(dtype, heads // kv_heads, width)
    threads = min(available_threads(), batch * kv_heads, k.numel() // ELEMENTS_PER_THREAD)
    job = pack(
        batch,
        kv_heads,
        keys,
        threads > 1,
        scale,
        out.data_ptr(),
        0 if log_totals is None else log_totals.data_ptr(),
        *[field for place in places for field in place[:4]],
    )
    if threads > 1:
        run_on_threads(address, job, threads)
    else:
        run_here(job)
    return out, log_totals


@cache
def _kernel(dtype: torch.dtype, group: int, width: int) -> tuple[int, Any, Any]:
    from torch_rope._cpu.decode_kernel import Job, Variant, compile_kernel
    from torch_rope._cpu.intrinsics import packer

    address = compile_kernel(Variant(dtype, group, width)).address
    return address, as_function(address), packer(Job())
