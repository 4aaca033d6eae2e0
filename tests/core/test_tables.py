"""Nothing can spoil the tables, they hold no memory of earlier calls, and their cost is bounded."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
import torch
from oracle import assert_exact, plain_frequencies
from torch._subclasses import FakeTensorMode

import torch_rope as tr
from torch_rope import scaling
from torch_rope._core import inv_freq, tables


@pytest.fixture(autouse=True)
def empty_cache():
    tr.clear_cache()


@pytest.fixture(params=["torch", "numba"])
def cpu_backend(request):
    pytest.importorskip(request.param)
    with tr.use_backend(request.param):
        yield


def check(rope, x=None, offset=4000):
    x = torch.randn(1, 2, 100, 16) if x is None else x
    expected = oracle.rotate(x, torch.arange(x.shape[2]) + offset, plain_frequencies(16))
    assert_exact(rope.rotate(x, offset=offset), expected)


def test_casts_and_earlier_dtypes_change_nothing(cpu_backend):
    rope = tr.RotaryEmbedding(16).to(torch.bfloat16)
    for dtype in (torch.bfloat16, torch.float32, torch.float16, torch.float32):
        check(rope, torch.randn(1, 2, 4096, 16).to(dtype), offset=0)
    assert not rope.state_dict() and not list(rope.buffers())


def test_autocast_tf32_and_the_default_dtype_change_nothing(cpu_backend):
    x = torch.randn(1, 2, 100, 16)
    torch.set_float32_matmul_precision("medium")
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"):
            check(tr.RotaryEmbedding(16), x)
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("mode", [lambda: torch.device("meta"), FakeTensorMode])
def test_building_and_calling_without_real_tensors(cpu_backend, mode):
    with mode(), tr.use_backend("torch"):
        rope, sinusoidal = tr.RotaryEmbedding(16), tr.SinusoidalEmbedding(16)
        assert rope.rotate(torch.empty(1, 2, 100, 16), offset=4000).shape == (1, 2, 100, 16)
        assert sinusoidal(torch.empty(100, 16)).shape == (100, 16)
    check(rope.to_empty(device="cpu"))
    assert_exact(
        sinusoidal(torch.zeros(100, 16))[:, ::2], (torch.arange(100)[:, None] * plain_frequencies(16)).sin()
    )


def test_a_first_call_under_inference_mode_then_training(cpu_backend):
    x = torch.randn(1, 2, 100, 16, requires_grad=True)
    with torch.inference_mode():
        rope, positions = tr.RotaryEmbedding(16), torch.arange(100)
        rope.rotate(x)
    for out in (rope.rotate(x), rope.rotate(x, positions)):
        assert_exact(torch.autograd.grad(out, x, out)[0], x.detach().double())


def test_what_a_call_returns_is_not_the_cache(cpu_backend):
    rope, sinusoidal = tr.RotaryEmbedding(16), tr.SinusoidalEmbedding(16)
    before = sinusoidal(torch.zeros(100, 16))
    for returned in (
        *rope.cos_sin(torch.arange(5000)),
        rope.frequencies(),
        sinusoidal.rows(torch.arange(100)),
    ):
        returned.zero_()
    check(rope)
    assert torch.equal(sinusoidal(torch.zeros(100, 16)), before)


def test_equal_encodings_and_copies_share_one_table(cpu_backend):
    rope = tr.RotaryEmbedding(16)
    for twin in (rope, tr.RotaryEmbedding(16), copy.deepcopy(rope), pickle.loads(pickle.dumps(rope))):
        check(twin)
    assert [(table.device.type, table.rows) for table in tr.cache_info()] == [("cpu", 8192)]
    tr.RotaryEmbedding(16, 500.0).rotate(torch.zeros(1, 1, 100, 16))
    with tr.use_backend("torch"):
        rope.rotate(torch.zeros(1, 1, 100, 16, device="meta"))
    assert [table.device.type for table in tr.cache_info()] == ["cpu", "cpu", "meta"]
    tr.clear_cache()
    assert tr.cache_info() == []


def test_a_far_position_builds_no_table(cpu_backend):
    check(tr.RotaryEmbedding(16), offset=10**9)
    tr.SinusoidalEmbedding(16)(torch.zeros(1, 16), offset=10**9)
    tr.SinusoidalEmbedding(16)(torch.zeros(2, 16), torch.tensor([0, 10**9]))
    assert tr.cache_info() == []


def test_the_cache_stays_within_its_bounds():
    for theta in range(100):
        tr.SinusoidalEmbedding(4, theta + 2)(torch.zeros(100, 4))
    assert len(tr.cache_info()) == tables.MAX_TABLES_PER_DEVICE
    for theta in range(6):
        tr.SinusoidalEmbedding(2048, theta + 2)(torch.zeros(8192, 2048, device="meta"))
    held = sum(table.nbytes for table in tr.cache_info() if table.device.type == "meta")
    assert held == tables.MAX_BYTES_PER_DEVICE


def test_table_rows_equal_computed_rows(cpu_backend):
    rope, x = tr.RotaryEmbedding(16), torch.randn(1, 2, 100, 16)
    assert torch.equal(rope.rotate(x, offset=77), rope.rotate(x, torch.arange(100.0) + 77))


def test_threads_that_grow_and_clear_the_cache():
    rope = tr.RotaryEmbedding(16)

    def work(seed):
        for turn in range(12):
            check(rope, torch.randn(1, 4, 64 << (seed + turn) % 6, 16), offset=seed)
            if turn % 5 == 0:
                tr.clear_cache()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


@pytest.mark.parametrize(
    "rule", [scaling.DynamicNTK(2, 8), scaling.LongRoPE([1] * 8, range(2, 10), 8, factor=2)]
)
def test_length_dependent_rules_keep_no_state_and_treat_rows_apart(cpu_backend, rule):
    rope, x = tr.RotaryEmbedding(16, scaling=rule), torch.randn(3, 2, 6, 16)
    offsets = [5000, 0, 3]
    together = rope(x, x, offset=offsets)[0]
    for row, offset in enumerate(offsets):
        one, positions = x[row : row + 1], torch.arange(6) + offset
        expected = oracle.rotate(one, positions, rope.frequencies(offset + 6), factor=rope.attention_factor)
        assert_exact(together[row : row + 1], expected)
        assert_exact(rope(one, one, offset=offset)[0], expected)
        assert_exact(rope(one, one, positions)[0], expected)
        assert_exact(rope.rotate(one, positions, length=offset + 6), expected)
        assert_exact(tr.apply_rotary(one, *rope.cos_sin(positions, length=offset + 6)), expected)
        assert_exact(rope.shift(rope.rotate(one, length=offset + 6), offset, length=offset + 6), expected)
    assert not torch.equal(rope.frequencies(9), rope.frequencies(8))
    assert torch.equal(rope.frequencies(), rope.frequencies(8))


def test_angles_on_a_device_without_float64():
    frequencies, x = plain_frequencies(128)[None, None], torch.randn(1, 4, 1000, 128)
    for positions in (torch.randint(-(2**31), 2**31, (1000,)), torch.randn(1000) * 1e4):
        rows = inv_freq._cos_sin_in_fixed_point(positions[None, :, None], frequencies, 1.0, torch.float32)
        assert_exact(tr.apply_rotary(x, *rows), oracle.rotate(x, positions, frequencies[0, 0]))


@pytest.mark.parametrize("stored_as", [torch.float32, torch.bfloat16, torch.float16])
def test_a_stored_inv_freq_loads_only_if_it_agrees(stored_as):
    block = tr.Attention(64, 2, encoding=tr.RotaryEmbedding(32, 1e6))
    for key in ("encoding.inv_freq", "rotary_emb.inv_freq"):
        result = block.load_state_dict(block.state_dict() | {key: plain_frequencies(32, 1e6).to(stored_as)})
        assert not result.unexpected_keys
        for wrong in (plain_frequencies(32, 9e5), plain_frequencies(16, 1e6)):
            with pytest.raises(RuntimeError, match="inv_freq in the checkpoint does not agree"):
                block.load_state_dict(block.state_dict() | {key: wrong.to(stored_as)}, strict=False)
