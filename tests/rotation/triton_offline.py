"""Compiles the Triton kernel for a GPU that is not here, through the real launcher, and prints a report.

It is a program of its own because Triton picks interpreter or compiler when it is imported.
"""

import json
import re
import sys

import torch
import triton
from torch import nn
from triton.backends.compiler import GPUTarget

import torch_rope as tr
from torch_rope.rotation import triton_backend as gpu
from torch_rope.rotation.triton_kernel import rotate_kernel

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
compiled = {}


class AbsentDevice:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget(*TARGETS[sys.argv[1]])


class CompileOnly:
    def __getitem__(self, grid):
        def launch(*arguments, **options):
            kernel = rotate_kernel.warmup(*arguments, grid=grid, **options)
            compiled[kernel.hash] = kernel

        return launch


def run(batch, seq, *, dtype=torch.bfloat16, width=128, ids=False, rows=False, norm=False, **settings):
    rope = tr.RotaryEmbedding(width, **settings)
    q, k = (torch.zeros(batch, heads, seq, width, dtype=dtype, requires_grad=True) for heads in (32, 8))
    positions = torch.zeros(rope.num_axes, batch, seq + 1, dtype=torch.long)[..., seq % 2 :][..., :seq]
    norms = dict.fromkeys(("q_norm", "k_norm"), nn.RMSNorm(width, dtype=dtype) if norm else None)
    if rows:
        outs = [tr.apply_rotary(q, *rope.cos_sin(positions))]
    else:
        outs = rope(q, k, positions if ids else None, offset=seq**5, **norms)
    torch.autograd.backward(outs, [torch.zeros_like(out) for out in outs])


VARIANTS = {
    "halves": {},
    "adjacent, position ids, float16": {"interleaved": True, "ids": True, "dtype": torch.float16},
    "partial, float32": {"rotary_dim": 48, "width": 80, "rotary_start": 16, "dtype": torch.float32},
    "given rows, 512 wide": {"rows": True, "width": 512},
    "norm": {"norm": True},
    "norm, adjacent, partial, axes": {
        "norm": True,
        "interleaved": True,
        "rotary_dim": 64,
        "axes": [0, 1] * 16,
        "ids": True,
    },
    "by head, float64": {"frequencies": torch.ones(8, 64), "dtype": torch.float64},
}

if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentDevice())
    gpu.rotate_kernel, gpu.unsupported = CompileOnly(), lambda x: None
    gpu._REUSES_KERNELS, gpu.check_kernel = False, lambda call, prepare: None  # nothing runs here
    report = {}
    for name, options in VARIANTS.items():
        compiled.clear()
        with tr.use_backend("triton"):
            for batch, seq in ((1, 1), (2, 16), (3, 101)):
                run(batch, seq, **options)
        report[name] = [
            re.findall(
                r"(?:ld|st)\.global[.\w]*|(?:sin|cos)\.approx|cvt\.rmi\.f64", kernel.asm.get("ptx", "")
            )
            for kernel in compiled.values()
        ]
    print(json.dumps(report))
