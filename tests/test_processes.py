"""What only a fresh process can show: imports, forks, missing extras and a read-only install."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run(code, cwd=ROOT):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [sys.executable, "-B", "-c", textwrap.dedent(code)]
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_without_any_extra_the_torch_backend_serves():
    output = run("""
        import sys
        sys.modules.update(dict.fromkeys(["numpy", "numba", "triton", "transformers", "tqdm", "matplotlib"]))
        import torch, torch_rope as tr
        block = tr.Attention(32, 4, encoding=tr.RotaryEmbedding(8), qk_norm=True)
        block(torch.randn(1, 5, 32)).sum().backward()
        print(tr.backend_for(torch.ones(1)), tr.from_config("qwen3-8b").theta)
        try:
            tr.use_backend("numba").__enter__()
        except ModuleNotFoundError as error:
            print("[cpu]" in str(error))
    """)
    assert output == ["torch", "1000000.0", "True"]


def test_import_and_a_first_call_load_nothing_heavy():
    output = run("""
        import sys, torch
        heavy = {"numba", "triton", "transformers", "sympy", "torch._dynamo", "torch.distributed.tensor"}
        heavy -= set(sys.modules)
        import torch_rope as tr
        print(*heavy & set(sys.modules), "|")
        tr.Attention(32, 4, encoding=tr.RotaryEmbedding(8))(torch.randn(1, 5, 32))
        print(*heavy & set(sys.modules) - {"numba"})
    """)
    assert output == ["|"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_forked_workers_survive_a_parallel_call_in_the_parent():
    pytest.importorskip("numba")
    output = run("""
        import os, torch, torch_rope as tr
        torch.set_num_threads(3)
        rope, x = tr.RotaryEmbedding(64), torch.randn(1, 8, 512, 64)
        expected = rope.rotate(x)
        loader = torch.utils.data.DataLoader(
            [x] * 4, batch_size=None, collate_fn=rope.rotate, num_workers=2, multiprocessing_context="fork", timeout=60
        )
        print(all(torch.equal(out, expected) for out in loader), torch.get_num_threads(), flush=True)
        if os.fork() == 0:  # unlike a DataLoader, a bare fork keeps the thread count
            os._exit(0 if (rope.rotate(x).numpy() == expected.numpy()).all() else 1)
        print(os.wait()[1])
    """)
    assert output == ["True", "3", "0"]


def test_the_install_directory_is_never_written_to(tmp_path):
    pytest.importorskip("numba")
    shutil.copytree(
        ROOT / "torch_rope", tmp_path / "torch_rope", ignore=shutil.ignore_patterns("__pycache__")
    )
    files = set(tmp_path.rglob("*"))
    for path in files:
        path.chmod(0o555)
    try:
        code = """
            import torch, torch_rope as tr
            tr.RotaryEmbedding(8).rotate(torch.ones(1, 1, 1, 8))
            print(tr.__file__)
        """
        assert Path(run(code, tmp_path)[0]).is_relative_to(tmp_path)
        assert set(tmp_path.rglob("*")) == files  # permissions alone would not stop root
    finally:
        for path in files:
            path.chmod(0o755)
