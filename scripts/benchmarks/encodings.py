"""Every other call of an encoding, beside transformers or the few lines that people write themselves."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama
from transformers.models.t5 import modeling_t5 as t5

import torch_rope as tr
from benchmarks.harness import Case, Wrapped, training


def cases(tokens: int) -> Iterator[Case]:
    for group in (_absolute, _biases, _rotary):
        yield from group(tokens)


def _absolute(tokens: int) -> Iterator[Case]:
    ids = torch.arange(tokens).repeat(3, 1)
    sinusoidal = tr.SinusoidalEmbedding(640)
    for dtype in (torch.bfloat16, torch.float32):
        x, rows = torch.randn(3, tokens, 640, dtype=dtype), sinusoidal.rows(ids[0], dtype=dtype)
        name = f"sinusoidal, {str(dtype).removeprefix('torch.')}"
        sliced = Wrapped(lambda rows, x: x + rows[: x.shape[1]], rows)
        gathered = Wrapped(lambda rows, x, ids: x + torch.embedding(rows, ids), rows)
        yield name, partial(sinusoidal, x), {"x + buffer": partial(sliced, x)}
        yield f"{name}, ids", partial(sinusoidal, x, ids), {"x + buffer[ids]": partial(gathered, x, ids)}
    leaf = x.clone().requires_grad_()
    yield (
        "sinusoidal, training",
        training(partial(sinusoidal, leaf), leaf),
        {"x + buffer": training(partial(sliced, leaf), leaf)},
    )
    learned, embedding = tr.LearnedEmbedding(tokens, 640), nn.Embedding(tokens, 640)
    embedding.weight = learned.weight
    yield "learned", partial(learned, x), {"nn.Embedding": lambda: x + embedding(torch.arange(tokens))}
    yield "learned, ids", partial(learned, x, ids), {"nn.Embedding": lambda: x + embedding(ids)}
    yield (
        "learned, ids, training",
        training(partial(learned, leaf, ids), learned.weight, leaf),
        {"nn.Embedding": training(lambda: leaf + embedding(ids), learned.weight, leaf)},
    )
    grid = tr.LearnedGridEmbedding((tokens, 1), 640)
    whole = Wrapped(lambda rows, x: x + rows, grid.weight.detach())
    yield "learned grid", partial(grid, x), {"x + parameter": partial(whole, x)}


def _biases(tokens: int) -> Iterator[Case]:
    ids, alibi, bias = torch.arange(tokens), tr.ALiBi(6), tr.T5Bias(6)
    stock = t5.T5Attention(t5.T5Config(num_heads=6), has_relative_attention_bias=True)
    stock.relative_attention_bias.weight = bias.weight
    yield "T5Bias", partial(bias, ids, ids), {"transformers": lambda: stock.compute_bias(tokens, tokens)[0]}
    by_hand = Wrapped(
        lambda slopes, q, k: slopes * (k - q[:, None]).abs(),
        -alibi.slopes.to(ids.device).float()[:, None, None],
    )
    yield "ALiBi", partial(alibi, ids, ids), {"slopes * distance": partial(by_hand, ids, ids)}
    shaw, q = tr.ShawRelative(64, 16), torch.randn(1, 6, tokens, 64)

    def vectors(weight: Tensor, q: Tensor) -> Tensor:
        rows = torch.embedding(weight, (ids - ids[:, None]).clamp(-16, 16) + 16)
        return torch.einsum("bhqd,qkd->bhqk", q, rows)

    yield (
        "ShawRelative",
        partial(shaw, q, ids, ids),
        {"einsum": partial(Wrapped(vectors, shaw.weight.detach()), q)},
    )


def _rotary(tokens: int) -> Iterator[Case]:
    """The peers are transformers' rows and rotation, unless ours too has its rows ready-made."""
    rope, make_rows = tr.RotaryEmbedding(96), llama.LlamaRotaryEmbedding(llama.LlamaConfig(head_dim=96))
    q, k = (torch.randn(2, tokens, heads, 96).transpose(1, 2) for heads in (6, 2))
    ids = torch.arange(tokens).repeat(2, 1)

    def stock(ids: Tensor, q: Tensor = q, k: Tensor = k) -> tuple[Tensor, Tensor]:
        return llama.apply_rotary_pos_emb(q, k, *make_rows(q, ids))

    def turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return x * cos + llama.rotate_half(x) * sin

    for name, at in (("cos_sin", ids), ("cos_sin, far", ids + 30_000)):
        yield (
            name,
            partial(rope.cos_sin, at),
            {"transformers": lambda at=at: [x[..., :48] for x in make_rows(q, at)]},
        )
    rows, doubled = rope.cos_sin(ids), [row[:, None] for row in make_rows(q, ids)]
    yield "apply_rotary", partial(tr.apply_rotary, q, *rows), {"transformers": partial(turn, q, *doubled)}
    delta = torch.tensor([[-5]])
    yield "shift", partial(rope.shift, k, -5), {"transformers": lambda: turn(k, *make_rows(k, delta))}
    offsets = torch.tensor([3, 900])
    yield (
        "an offset per row",
        partial(rope, q, k, offset=offsets),
        {"transformers": lambda: stock(ids + offsets[:, None])},
    )
    yield "fractional positions", partial(rope, q, k, ids / 3), {"transformers": partial(stock, ids / 3)}

    with tr.use_backend("torch"):
        for dtype in (torch.float32, torch.bfloat16):
            cast = q.to(dtype), k.to(dtype)
            name = f"torch backend, {str(dtype).removeprefix('torch.')}"
            yield name, partial(rope, *cast, ids), {"transformers": partial(stock, ids, *cast)}

    def by_angles(angles: Tensor) -> tuple[Tensor, Tensor]:
        angles = torch.cat((angles, angles), -1)
        cos, sin = angles.cos(), angles.sin()
        return turn(q, cos, sin), turn(k, cos, sin)

    learnable = tr.RotaryEmbedding(96, learnable=True)
    q, k = q.detach().requires_grad_(), k.detach().requires_grad_()
    rates = learnable.learned_frequencies
    yield (
        "learnable, training",
        training(partial(learnable, q, k, ids), q, k, rates),
        {"rotate_half": training(lambda: by_angles(ids[:, None, :, None] * rates), q, k, rates)},
    )
    mixed, places = tr.RotaryEmbedding.mixed(96, 6), tr.positions.grid_positions((tokens, 1))
    k = torch.randn_like(q).requires_grad_()
    per_head = mixed.learned_frequencies
    yield (
        "mixed, training",
        training(partial(mixed, q, k, places), q, k, per_head),
        {
            "rotate_half": training(
                lambda: by_angles((places[..., None] * per_head[:, :, None]).sum(0)), q, k, per_head
            )
        },
    )
