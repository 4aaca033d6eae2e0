"""Whole attention blocks: decoding beside transformers, and every form at two lengths."""

from functools import partial
from itertools import product

import torch
from torch import Tensor, nn

import torch_rope as tr
from benchmarks.harness import Call, Table, peak_megabytes, race

QWEN3 = {"small": (384, 4, 2), "0.6B": (1024, 16, 8), "8B": (4096, 32, 8)}  # width, query and KV heads of 128


def qwen3_blocks(size: str, device: str, dtype: torch.dtype) -> tuple[tr.Attention, nn.Module, nn.Module]:
    """Ours, and transformers' block and rotary module, with the same weights."""
    from transformers.models.qwen3 import modeling_qwen3 as qwen3

    dim, heads, kv_heads = QWEN3[size]
    config = qwen3.Qwen3Config(
        hidden_size=dim,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=128,
        attn_implementation="sdpa",
    )
    theirs, ours = qwen3.Qwen3Attention(config, 0), tr.Attention.from_config(config)
    ours.load_state_dict(theirs.state_dict())
    return (
        ours.to(device, dtype).eval(),
        theirs.to(device, dtype).eval(),
        qwen3.Qwen3RotaryEmbedding(config).to(device),
    )


def our_step(block: nn.Module, x: Tensor, cache: tr.KVCache) -> Tensor:
    """The cache is put back afterwards, so that its length stays put."""
    before = vars(cache).copy()
    out = block(x, cache=cache)
    vars(cache).update(before)
    return out


@torch.no_grad()
def decode(device: str, sizes: list[int]) -> None:
    table = Table(
        "One decode step of a Qwen3 block, microseconds",
        ["block", "cached", "dtype", "ours", "transformers", "x"],
    )
    for size, cached, dtype in product(("0.6B", "8B"), sizes, (torch.float32, torch.bfloat16)):
        times = race(_decode_calls(size, cached, device, dtype), device, flush=False)
        table.add(
            {"block": size, "cached": cached, "dtype": dtype, "x": times["transformers"] / times["ours"]}
            | times
        )


def _decode_calls(size: str, cached: int, device: str, dtype: torch.dtype) -> dict[str, Call]:
    from transformers import DynamicCache

    ours, theirs, rotary = qwen3_blocks(size, device, dtype)
    x = torch.randn(1, 1, ours.dim, device=device, dtype=dtype)
    keys, values = torch.randn(2, 1, 8, cached, 128, device=device, dtype=dtype)
    our_cache, their_cache = tr.KVCache(), DynamicCache()
    our_cache.append([keys, values], None, False)
    their_cache.update(keys, values, 0)
    rows = rotary(x, torch.tensor([[cached]], device=device))

    def their_step() -> Tensor:
        their_cache.layers[0].keys, their_cache.layers[0].values = keys, values
        return theirs(x, rows, None, their_cache)[0]

    torch.testing.assert_close(our_step(ours, x, our_cache), their_step(), atol=0.02, rtol=0.02)
    return {"ours": partial(our_step, ours, x, our_cache), "transformers": their_step}


def _forms() -> dict[str, nn.Module]:
    rope, block = tr.RotaryEmbedding(64), partial(tr.Attention, 512, 8, causal=True)
    latent = {"kv_rank": 128, "content_dim": 32, "rope_dim": 32, "value_dim": 64}
    return {
        "rotary": block(encoding=rope),
        "rotary, window 256": block(encoding=rope, sliding_window=256),
        "zoned, trained on 512": block(encoding=tr.Zoned(rope, 512)),
        "rectified, window 512": block(encoding=tr.Rectified(rope, 512)),
        "xPos": block(encoding=tr.XPos(64)),
        "ALiBi": block(encoding=tr.ALiBi(8)),
        "T5": block(encoding=tr.T5Bias(8, bidirectional=False)),
        "Shaw": block(encoding=tr.ShawRelative(64, 16)),
        "latent": tr.LatentAttention(512, 8, encoding=tr.RotaryEmbedding(32), causal=True, **latent),
        "linear": tr.LinearAttention(512, 8, encoding=rope, causal=True),
        "linear, not causal": tr.LinearAttention(512, 8, encoding=rope),
    }


@torch.no_grad()
def forms(device: str, sizes: list[int]) -> None:
    columns = [
        "form",
        "tokens",
        "prefill, ms",
        "peak, MB",
        "decode, us",
        "cache, MB",
        "prefill / rotary",
        "decode / rotary",
    ]
    table = Table("Attention forms: width 512, 8 heads, float32", columns)
    for tokens in sizes:
        blocks = {name: block.to(device).eval() for name, block in _forms().items()}
        x, caches = torch.randn(1, tokens + 1, 512, device=device), {name: tr.KVCache() for name in blocks}
        prompts = {name: partial(block, x[:, :-1]) for name, block in blocks.items()}
        prefill = race(prompts, device)
        for name, prompt in prompts.items():
            prompt(cache=caches[name])
        steps = {name: partial(our_step, block, x[:, -1:], caches[name]) for name, block in blocks.items()}
        step = race(steps, device, flush=False)
        for name in blocks:
            values = [name, tokens, prefill[name] / 1e3, peak_megabytes(prompts[name], device), step[name]]
            values += [
                caches[name].nbytes / 1e6,
                prefill[name] / prefill["rotary"],
                step[name] / step["rotary"],
            ]
            table.add(dict(zip(columns, values, strict=True)))
