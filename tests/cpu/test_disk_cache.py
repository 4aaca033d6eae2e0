"""Compiled kernels on disk: found again, never mistaken for another, and never trusted when damaged."""

import sys
from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
import torch
from test_processes import run

import torch_rope as tr

pytest.importorskip("numba")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="kernels are kept on Linux only")

from torch_rope._cpu import disk_cache, rotary_kernel  # noqa: E402
from torch_rope.rotation import plan  # noqa: E402


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """Calling it rotates as a new process would, checks the result, and says how many kernels were compiled."""
    monkeypatch.setattr(disk_cache._config, "CACHE_DIR", str(tmp_path))
    compile_kernel = rotary_kernel.compile_kernel

    def start_anew():
        compiled, x = [], torch.randn(1, 2, 5, 8)
        monkeypatch.setattr(plan, "_plans", {})
        monkeypatch.setattr(
            rotary_kernel, "compile_kernel", lambda each: compiled.append(each) or compile_kernel(each)
        )
        with tr.use_backend("numba"):
            out = tr.RotaryEmbedding(8).rotate(x)
        oracle.assert_exact(out, oracle.rotate(x, torch.arange(5), oracle.plain_frequencies(8)))
        return len(compiled)

    return start_anew


def test_a_damaged_file_is_replaced(compilations, tmp_path):
    assert (compilations(), compilations()) == (1, 0)
    (file,) = (tmp_path / "torch_rope").iterdir()
    whole = file.read_bytes()
    for damaged in (b"", whole[:-100], whole[:500] + bytes([whole[500] ^ 1]) + whole[501:]):
        file.write_bytes(damaged)
        assert (compilations(), compilations()) == (1, 0)


@pytest.mark.parametrize(("name", "value"), [("__version__", "99"), ("processor", lambda: ("generic", ""))])
def test_another_release_or_processor_has_its_own_file(compilations, tmp_path, monkeypatch, name, value):
    monkeypatch.setattr(disk_cache, "_environment", disk_cache._environment.__wrapped__)
    compilations()
    monkeypatch.setattr(disk_cache, name, value)
    assert (compilations(), compilations()) == (1, 0)
    assert len(list((tmp_path / "torch_rope").iterdir())) == 2


def test_a_folder_that_cannot_be_written_costs_time_only(compilations, tmp_path):
    (tmp_path / "torch_rope").touch()
    assert (compilations(), compilations()) == (1, 1)


def test_processes_that_start_together_leave_kernels_for_the_next(tmp_path):
    code = """
        import torch, torch_rope as tr
        from torch_rope._cpu import disk_cache
        block = tr.Attention(16, 2, encoding=tr.RotaryEmbedding(8), causal=True)
        x, cache = torch.randn(1, 200, 16), tr.KVCache()
        with tr.use_backend("numba"), torch.no_grad():
            block(x[:, :-1], cache=cache)
            step = block(x[:, -1:], cache=cache)
        with tr.use_backend("torch"):
            print(torch.allclose(step, block(x)[:, -1:], atol=1e-5))
        print(*{type(owner).__name__ for owner in disk_cache._alive})
    """
    with ThreadPoolExecutor(3) as pool:
        assert [out[0] for out in pool.map(lambda _: run(code, NUMBA_CACHE_DIR=tmp_path), range(3))] == [
            "True"
        ] * 3
    assert run(code, NUMBA_CACHE_DIR=tmp_path) == ["True", "ExecutionEngine"]
