"""Every other public call, beside transformers or the few lines that people write themselves."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import torch_rope as tr
from benchmarks.attention import qwen3_blocks
from benchmarks.harness import Call, Table, compiled, peak_megabytes, race
from benchmarks.rotation import make_qk
from torch_rope import positions

Case = tuple[str, Call, str, Call]  # our call's name, our call, the peer's name, the peer's call


class AddTable(nn.Module):
    """The tutorial's sinusoidal module: a fixed buffer, cast along with the model."""

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self.register_buffer("rows", rows)

    def forward(self, x: Tensor, ids: Tensor | None = None) -> Tensor:
        return x + (self.rows[: x.shape[1]] if ids is None else self.rows[ids])


def _absolute(tokens: int) -> Iterator[Case]:
    ids = torch.arange(tokens).repeat(3, 1)
    sinusoidal, learned, embedding = (
        tr.SinusoidalEmbedding(640),
        tr.LearnedEmbedding(tokens, 640),
        nn.Embedding(tokens, 640),
    )
    for dtype in (torch.bfloat16, torch.float32):
        x, buffer = torch.randn(3, tokens, 640, dtype=dtype), AddTable(sinusoidal.rows(ids[0], dtype=dtype))
        name = f"sinusoidal, {str(dtype).removeprefix('torch.')}"
        yield name, partial(sinusoidal, x), "x + buffer", partial(buffer, x)
        yield f"{name}, ids", partial(sinusoidal, x, ids), "x + buffer[ids]", partial(buffer, x, ids)
    yield "learned", partial(learned, x), "nn.Embedding", lambda: x + embedding(torch.arange(tokens))
    yield "learned, ids", partial(learned, x, ids), "nn.Embedding", lambda: x + embedding(ids)


def _rows_and_biases(tokens: int) -> Iterator[Case]:
    from transformers.models.llama import modeling_llama as llama
    from transformers.models.t5 import modeling_t5 as t5

    ids, rope = torch.arange(tokens)[None], tr.RotaryEmbedding(128)
    theirs = llama.LlamaRotaryEmbedding(llama.LlamaConfig())
    yield "cos_sin", partial(rope.cos_sin, ids), "transformers", partial(theirs, torch.zeros(1), ids)
    keys = ids[0]
    stock = t5.T5Attention(t5.T5Config(num_heads=6), has_relative_attention_bias=True)
    yield (
        "T5Bias",
        partial(tr.T5Bias(6), keys, keys),
        "transformers",
        partial(stock.compute_bias, tokens, tokens),
    )
    slopes = tr.ALiBi(6).slopes.float()[:, None, None]
    yield (
        "ALiBi",
        partial(tr.ALiBi(6), keys, keys),
        "slopes * distance",
        lambda: -slopes * (keys - keys[:, None]).abs(),
    )


def _builders(tokens: int) -> Iterator[Case]:
    mask = (torch.arange(tokens) >= torch.arange(3)[:, None]).long()
    yield (
        "positions_from_mask",
        partial(positions.positions_from_mask, mask),
        "cumsum, masked_fill",
        lambda: (mask.cumsum(-1) - 1).masked_fill(mask == 0, 0),
    )
    bounds = torch.arange(0, 12 * tokens + 1, 12)

    def by_document() -> Tensor:
        return torch.cat([torch.arange(length) for length in bounds.diff().tolist()])

    yield "packed_positions", partial(positions.packed_positions, bounds), "a loop", by_document

    def zigzag() -> Tensor:
        pieces = [torch.arange(length).chunk(4) for length in bounds.diff().tolist()]
        return torch.cat([piece[index] for piece in pieces for index in (0, 3)])

    yield "shard_positions", partial(positions.shard_positions, bounds, 0, 2, zigzag=True), "a loop", zigzag
    yield (
        "grid_positions",
        partial(positions.grid_positions, (tokens, 9)),
        "cartesian_prod",
        lambda: torch.cartesian_prod(torch.arange(tokens), torch.arange(9)),
    )


def _masked_attention(tokens: int) -> Iterator[Case]:
    """Forward and backward. The peers use our rotation, so only the handling of the mask differs."""
    rope, slots = tr.RotaryEmbedding(32), torch.arange(tokens)
    packed, windowed = (
        tr.Attention(192, 6, encoding=rope, causal=True, sliding_window=w) for w in (None, 96)
    )
    x, bounds = torch.randn(1, tokens, 192), torch.tensor([*range(0, tokens, 11), tokens])

    def by_hand(block: tr.Attention, ids: Tensor, attend: Call) -> Tensor:
        q, k, v = (
            side(x).unflatten(-1, (6, 32)).transpose(1, 2)
            for side in (block.q_proj, block.k_proj, block.v_proj)
        )
        return block.o_proj(attend(*rope(q, k, ids), v).transpose(1, 2).flatten(2))

    def looped(*qkv: Tensor) -> Tensor:
        sizes = [stop - start for start, stop in pairwise(bounds.tolist())]
        pieces = zip(*(side.split(sizes, 2) for side in qkv), strict=True)
        return torch.cat([F.scaled_dot_product_attention(*piece, is_causal=True) for piece in pieces], 2)

    def banded(*qkv: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(
            *qkv, torch.ones(tokens, tokens, dtype=torch.bool).tril().triu(-95)
        )

    def train(forward: Call) -> Call:
        return torch.enable_grad()(lambda: forward().sum().backward())

    yield (
        "packed training",
        train(partial(packed, x, cu_seqlens=bounds)),
        "a loop",
        train(partial(by_hand, packed, slots % 11, looped)),
    )
    yield (
        "windowed training",
        train(partial(windowed, x)),
        "a dense mask",
        train(partial(by_hand, windowed, slots, banded)),
    )


def _compiled_block(tokens: int) -> Iterator[Case]:
    ours, theirs, rotary = qwen3_blocks("0.6B", str(torch.get_default_device()), torch.float32)
    x, ids = torch.randn(1, tokens, 1024), torch.arange(tokens)[None]

    def stock(x: Tensor) -> Tensor:
        return theirs(x, rotary(x, ids), None)[0]

    yield "Qwen3 block", partial(ours, x), "transformers", partial(stock, x)
    yield (
        "Qwen3 block, compiled",
        partial(compiled(ours), x),
        "transformers, compiled",
        partial(compiled(stock), x),
    )


@torch.no_grad()
def corners(device: str, sizes: list[int]) -> None:
    table = Table("Other calls, microseconds", ["call", "tokens", "ours", "peer", "its time", "x"])
    torch.set_default_device(None if device == "cpu" else device)
    for cases in (_absolute, _rows_and_biases, _builders, _masked_attention, _compiled_block):
        for tokens in sizes:
            for name, ours, peer, theirs in cases(tokens):
                times = race({"ours": ours, "its time": theirs}, device)
                table.add(
                    {"call": name, "tokens": tokens, "peer": peer, "x": times["its time"] / times["ours"]}
                    | times
                )
    torch.set_default_device(None)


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
