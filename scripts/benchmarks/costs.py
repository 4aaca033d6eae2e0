"""Start-up time and peak memory."""

import subprocess
import sys
from functools import partial

import torch

import torch_rope as tr
from benchmarks.harness import Table, peak_megabytes
from benchmarks.rotation import make_qk

_START_UP = """
import time, torch
q = torch.randn(1, 32, 512, 128, device="{device}")
start = time.perf_counter()
import torch_rope
imported = time.perf_counter()
torch_rope.RotaryEmbedding(128)(q, q)[0].cpu()
called = time.perf_counter()
torch_rope.from_config("qwen3-8b")
loaded = time.perf_counter()
torch_rope.from_config("llama-3.1-8b")
print(imported - start, called - imported, loaded - called, time.perf_counter() - loaded)
"""


def costs(device: str, sizes: list[int]) -> None:
    columns = ["import", "first call", "first from_config", "next from_config"]
    command = [sys.executable, "-c", _START_UP.format(device=device)]
    runs = [[float(word) for word in subprocess.check_output(command).split()] for _ in range(3)]
    Table("Start-up, milliseconds", columns).add(
        dict(zip(columns, (1e3 * torch.tensor(runs).median(0).values).tolist(), strict=True))
    )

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
