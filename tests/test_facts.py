"""What the papers say about position encodings, reproduced through the public calls."""

import math

import pytest
import torch
from torch.testing import assert_close

import torch_rope as tr


def turned(rope, vector, position):
    return rope.rotate(
        torch.as_tensor(vector, dtype=torch.float64).view(1, 1, 1, -1), offset=position
    ).flatten()


@pytest.mark.parametrize("dim", [1, 6, 7, 512])
def test_sinusoidal_formula(dim):
    positions = [0, 1, 17, 5000, 2**24 + 1, 2**31]
    expected = [
        [
            (math.cos if channel % 2 else math.sin)(p / 10000 ** (2 * (channel // 2) / dim))
            for channel in range(dim)
        ]
        for p in positions
    ]
    actual = tr.SinusoidalEmbedding(dim)(torch.zeros(6, dim), torch.tensor(positions))
    assert_close(actual, torch.tensor(expected), atol=5e-7, rtol=0)


def test_a_sinusoidal_shift_is_one_linear_map():
    rows = tr.SinusoidalEmbedding(8, theta=100).rows(torch.arange(400), dtype=torch.float64)
    step = torch.linalg.lstsq(rows[:100], rows[7:107]).solution
    assert_close(rows[200:393] @ step, rows[207:])


def test_gpt2_has_no_row_for_token_1025():
    table = tr.LearnedEmbedding(1024, 4)
    assert torch.equal(table(torch.zeros(1024, 4)), table.weight)
    with pytest.raises(IndexError, match=r"max_positions=1024.*resize"):
        table(torch.zeros(1025, 4))


def test_rotary_frequencies():
    expected = torch.tensor([500.0 ** (-2 * i / 64) for i in range(32)], dtype=torch.float64)
    assert_close(tr.RotaryEmbedding(64, 500.0).frequencies(), expected, atol=0, rtol=1e-15)


@pytest.mark.parametrize("interleaved", [False, True])
def test_norms_are_kept_and_scores_depend_on_distance_alone(interleaved):
    rope, (q, k) = tr.RotaryEmbedding(64, interleaved=interleaved), torch.randn(2, 64, dtype=torch.float64)
    for m, n in ((3, 10), (1000, 4), (10**6, 10**6 - 1)):
        assert_close(turned(rope, q, m).norm(), q.norm())
        assert_close(turned(rope, q, m) @ turned(rope, k, n), q @ turned(rope, k, n - m))


def test_worked_examples():
    rope = tr.RotaryEmbedding(2, frequencies=[math.pi / 6])
    assert turned(rope, [1, 0], 2).tolist() == pytest.approx([1 / 2, math.sqrt(3) / 2])

    rope = tr.RotaryEmbedding(2, frequencies=[math.pi / 4])
    for m, n in ((5, 3), (105, 103)):
        assert complex(*turned(rope, [1, 1], m)) * complex(
            *turned(rope, [1, 1], n)
        ).conjugate() == pytest.approx(2j)

    rope = tr.RotaryEmbedding(2, frequencies=[1e-4])
    for m, n, score in ((10, 7, 0.7398679667), (100, 97, 0.7398679667), (10, 4, 0.7397358668)):
        assert float(turned(rope, [1, 0.3], m) @ turned(rope, [0.8, -0.2], n)) == pytest.approx(
            score, abs=1e-10
        )


def test_long_range_decay_needs_correlated_q_and_k():
    rope = tr.RotaryEmbedding(128)
    bound = torch.complex(*rope.cos_sin(torch.arange(256))).cumsum(-1).abs().mean(-1)
    assert (bound.view(4, 64).mean(-1).diff() < 0).all()

    distances = torch.tensor([0, 4, 32, 256, 2048])
    q, independent = (torch.randn(4000, 1, 1, 128).expand(-1, -1, 5, -1) for _ in "qk")
    assert ((rope.rotate(q, distances) * q).sum(-1).mean((0, 1)).diff() < 0).all()
    assert (rope.rotate(q, distances) * independent).sum(-1).mean((0, 1)).abs().max() < 4 * math.sqrt(
        128 / 4000
    )


def test_qwen3_8b():
    from torch_rope.config import describe

    with torch.device("meta"):
        block = tr.Attention.from_config("qwen3-8b")
    assert (block.dim, block.num_heads, block.num_kv_heads, block.head_dim) == (4096, 32, 8, 128)
    assert (block.encoding.theta, describe("qwen3-8b").max_length) == (1_000_000, 40_960)
