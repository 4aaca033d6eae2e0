"""Start-up time and peak memory."""

import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial

import torch

import torch_rope as tr
from benchmarks.harness import Table, peak_megabytes
from benchmarks.rotation import make_qk

_START_UP = """
import time, torch
q = torch.randn(1, 32, 512, 128, device="{device}", requires_grad=True)
start = time.perf_counter()
import torch_rope
imported = time.perf_counter()
sum(x.sum() for x in torch_rope.RotaryEmbedding(128)(q, q)).backward()
q.grad.cpu()
called = time.perf_counter()
torch_rope.from_config("qwen3-8b")
print(imported - start, called - imported, time.perf_counter() - called)
"""
_NUMBA = "import time, torch; start = time.perf_counter(); import numba; print(time.perf_counter() - start)"


def _milliseconds(code: str, runs: int, folder: str) -> list[float]:
    environment = os.environ | {"NUMBA_CACHE_DIR": folder}
    outputs = [subprocess.check_output([sys.executable, "-c", code], env=environment) for _ in range(runs)]
    return [
        1e3 * statistics.median(map(float, column)) for column in zip(*map(bytes.split, outputs), strict=True)
    ]


def costs(device: str, sizes: list[int]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        _, cold, _ = _milliseconds(_START_UP.format(device=device), 1, folder)
        imported, warm, loaded = _milliseconds(_START_UP.format(device=device), 3, folder)
        (numba,) = _milliseconds(_NUMBA, 3, folder)
    row = {"import": imported, "first call on a machine": cold, "first call in a process": warm}
    row |= {"import numba": numba, "first call / import numba": warm / numba, "first from_config": loaded}
    Table("Start-up, milliseconds", row).add(row)

    table = Table("Peak memory of one call, MB", ["tokens", "q and k", "offset", "ids", "in place", "table"])
    for tokens in sizes:
        tr.clear_cache()
        rope, (q, k), ids = (
            tr.RotaryEmbedding(128),
            make_qk(tokens, torch.bfloat16, device),
            torch.arange(tokens, device=device),
        )
        rope(q, k)
        calls = {
            "offset": partial(rope, q, k),
            "ids": partial(rope, q, k, ids),
            "in place": partial(rope, q, k, ids, inplace=True),
        }
        row = {name: peak_megabytes(call, device) for name, call in calls.items()}
        held = sum(info.nbytes for info in tr.cache_info())
        table.add({"tokens": tokens, "q and k": (q.nbytes + k.nbytes) / 1e6, "table": held / 1e6} | row)
