"""Which backend serves a tensor."""

import importlib
import importlib.util
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType

from torch import Tensor

IMPORTING_PROCESS = os.getpid()
_MODULES = {"torch": "rotation.torch_backend", "numba": "_cpu.rotary", "triton": "rotation.triton_backend"}


def _is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(package) is not None
    except ImportError:
        return False


_INSTALLED = {name: _is_installed(name) for name in _MODULES}


class _Forced(threading.local):
    def __init__(self) -> None:
        self.backend: str | None = None


forced = _Forced()


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force "torch", "numba" or "triton" in this thread. A call that it cannot serve raises.

    A backward pass runs on the backend of its forward pass.
    """
    if name not in _MODULES:
        raise ValueError(f"backend {name!r} is unknown; choose one of {', '.join(map(repr, _MODULES))}")
    if not _INSTALLED[name]:
        source = "torch-rope's [cpu] extra" if name == "numba" else "a CUDA or ROCm build of torch"
        raise ModuleNotFoundError(f"backend {name!r} is not installed; it comes with {source}")
    outer, forced.backend = forced.backend, name
    try:
        yield
    finally:
        forced.backend = outer


def backend_for(x: Tensor) -> str:
    """The name of the backend that rotates an ordinary tensor like `x` in eager mode."""
    return choose(x, forced.backend)


def numba_serves(x: Tensor) -> bool:
    """For the work that only Numba has a kernel for, which any other backend leaves to torch."""
    return forced.backend in (None, "numba") and choose(x, None) == "numba"


def choose(x: Tensor, requested: str | None) -> str:
    name = requested or kernel_for(x)
    obstacle = load(name).obstacle(x)
    if obstacle is None:
        return name
    if requested:
        raise RuntimeError(f"backend {name!r} cannot serve this call: {obstacle}. Leave use_backend out")
    return "torch"


def kernel_for(x: Tensor) -> str:
    name = "numba" if x.is_cpu else "triton" if x.is_cuda else "torch"
    return name if _INSTALLED[name] else "torch"


@cache
def load(name: str) -> ModuleType:
    """A module with `obstacle(x)`, which says why it cannot serve, and `prepare(example)`."""
    return importlib.import_module(f"torch_rope.{_MODULES[name]}")
