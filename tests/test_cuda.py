"""What only a GPU can show. The suite in test_rotary.py also runs on it."""

import copy

import oracle
import pytest
import torch
from oracle import ENCODINGS, make_block, plain_frequencies
from torch.testing import assert_close

import torch_rope as tr
from torch_rope import scaling

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape, dtype=dtype, device="cuda")


def test_triton_is_chosen():
    pytest.importorskip("triton")
    assert tr.backend_for(randn(1, 1, 1, 8)) == "triton"


@pytest.mark.parametrize("seq_dim", [1, 2])
def test_more_than_two_to_the_31_elements_and_65535_tokens(seq_dim):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GB of free GPU memory")
    seq = 2**19 + 2**15
    x = randn(*((1, seq, 32, 128) if seq_dim == 1 else (1, 32, seq, 128)), dtype=torch.bfloat16)
    out = tr.RotaryEmbedding(128).rotate(x, seq_dim=seq_dim)
    x, out, picked = (
        x.transpose(seq_dim, 2),
        out.transpose(seq_dim, 2),
        torch.tensor([0, 65536, 2**19, seq - 1]),
    )
    oracle.assert_exact(out[:, :, picked], oracle.rotate(x[:, :, picked], picked, plain_frequencies(128)))


def every_call():
    q, k, x = randn(2, 4, 70, 16), randn(2, 2, 70, 16), randn(2, 70, 16)
    ids, norm = torch.randint(10**6, (2, 70), device="cuda"), torch.nn.RMSNorm(16, device="cuda")
    rope, sinusoidal = tr.RotaryEmbedding(16), tr.SinusoidalEmbedding(16)
    dynamic = tr.RotaryEmbedding(16, scaling=scaling.DynamicNTK(2, 8))
    longrope = tr.RotaryEmbedding(16, scaling=scaling.LongRoPE([1] * 8, [2] * 8, 8))

    def call():
        return [
            *rope(q, k, offset=3),
            *rope(q, k, ids, offset=ids[:, 0], q_norm=norm, k_norm=norm),
            *dynamic(q, k, ids),
            *dynamic(q, k, offset=3),
            *longrope(q, k, ids),
            rope.shift(k, 5),
            rope.shift(k, 0.5),
            tr.apply_rotary(q, *rope.cos_sin(ids)),
            sinusoidal(x),
            sinusoidal(x, ids),
        ]

    return call, [q, k, x, ids]


@pytest.mark.parametrize("name", ["torch", "triton"])
def test_no_call_waits_for_the_gpu(name):
    call, _ = every_call()
    with tr.use_backend(name):
        expected = call()
        torch.cuda.set_sync_debug_mode("error")
        try:
            actual = call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert_close(actual, expected)


@pytest.mark.parametrize("name", ["torch", "triton"])
@torch.no_grad()
def test_a_captured_graph_outlives_its_tables(name):
    (call, inputs), graph = every_call(), torch.cuda.CUDAGraph()
    with tr.use_backend(name):
        call()
        with torch.cuda.graph(graph):
            captured = call()
        tr.SinusoidalEmbedding(16)(randn(1, 5000, 16))
        tr.clear_cache()
        litter = [torch.full((128, 16), torch.nan, device="cuda") for _ in range(100)]
        for x in inputs:
            x.add_(1)
        graph.replay()
        assert_close(captured, call())
        del litter


def test_the_tensors_own_stream_and_device():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # a launch on another stream would run before its input is ready
        x = torch.randn(1, 2, 9, 16, device=device)
        with torch.cuda.device(0):
            out = tr.RotaryEmbedding(16).rotate(x)
    stream.synchronize()
    oracle.assert_exact(out, oracle.rotate(x, torch.arange(9), plain_frequencies(16)))


@pytest.mark.parametrize("name", ENCODINGS)
@pytest.mark.parametrize("window", [None, 40])
def test_attention_matches_the_cpu(name, window):
    block, x = make_block(name, torch.float32, sliding_window=window), torch.randn(2, 1100, 32)
    mask, on_gpu, cache = (
        torch.arange(1100) >= torch.tensor([[0], [7]]),
        copy.deepcopy(block).cuda(),
        tr.KVCache(),
    )
    expected, actual = block(x, attention_mask=mask), on_gpu(x.cuda(), attention_mask=mask.cuda())
    assert_close(actual.cpu()[mask], expected[mask], atol=1e-4, rtol=1e-3)
    for out in (expected, actual.cpu()):
        out[mask].square().mean().backward()
    assert_close(
        [p.grad.cpu() for p in on_gpu.parameters()],
        [p.grad for p in block.parameters()],
        atol=1e-4,
        rtol=1e-2,
    )
    with torch.no_grad():
        on_gpu(x[:, :-1].cuda(), attention_mask=mask[:, :-1].cuda(), cache=cache)
        assert_close(on_gpu(x[:, -1:].cuda(), cache=cache).cpu(), expected[:, -1:], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize(("name", "dynamic"), [("rotary", False), ("rotary", True), ("t5", True)])
@torch.no_grad()
def test_compiled_attention(mode, name, dynamic):
    """Only a length that is long or unknown reaches our operators."""
    torch.compiler.reset()
    block, x = make_block(name, torch.float32).cuda(), randn(2, 50, 32)
    compiled = torch.compile(block, fullgraph=True, mode=mode, dynamic=dynamic)
    for _ in range(3):
        assert_close(compiled(x), block(x), atol=1e-4, rtol=1e-3)
