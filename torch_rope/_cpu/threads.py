"""What the CPU kernel borrows from the process: torch's own OpenMP threads, and huge pages.

Numba's threading layers would start a second pool that competes with torch's, and each of them is
unsafe either after a fork or for concurrent callers.
"""

import ctypes
import mmap
import os
import sys
from typing import Any

import torch
from torch import Tensor

from torch_rope.rotation.backends import IMPORTING_PROCESS

# Smaller blocks come from memory that malloc already holds; larger ones are mapped afresh on each call.
FRESH_MAPPING_BYTES = 2**24
ELEMENTS_PER_THREAD = 2**15  # less work is not worth waking a thread for


def _function(name: str, result: Any, *arguments: Any) -> Any:
    """A function of the libraries that torch has loaded, or None."""
    function = getattr(ctypes.CDLL(torch._C.__file__), name, None)
    return function and ctypes.cast(function, ctypes.CFUNCTYPE(result, *arguments))


_parallel = _function("GOMP_parallel", None, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint)
_advise = _function("madvise", ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_Query = ctypes.CFUNCTYPE(ctypes.c_int)
thread_index = _function("omp_get_thread_num", ctypes.c_int) or _Query(lambda: 0)
thread_count = _function("omp_get_num_threads", ctypes.c_int) or _Query(lambda: 1)


def available_threads() -> int:
    """A forked child has OpenMP's state and none of its threads, so it has to stay serial."""
    return torch.get_num_threads() if _parallel and os.getpid() == IMPORTING_PROCESS else 1


def as_function(address: int) -> Any:
    """A kernel, to run in this thread alone."""
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p)(address)


def run_on_threads(function_address: int, argument: bytes, threads: int) -> None:
    _parallel(function_address, argument, threads, 0)


def prefer_huge_pages(x: Tensor) -> None:
    """Filling a large new tensor is mostly page faults, and this makes them 512 times fewer."""
    if sys.platform == "linux" and _advise and x.nbytes >= FRESH_MAPPING_BYTES:
        storage = x.untyped_storage()
        start = -(-storage.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        _advise(start, storage.nbytes() - mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
