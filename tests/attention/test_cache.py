"""The KV cache's memory and bookkeeping, and the small transformer that decodes with it."""

import copy

import pytest
import torch
from oracle import ENCODINGS, make_block
from torch.testing import assert_close

import torch_rope as tr


def inputs(batch, seq):
    return torch.randn(batch, seq, 32, dtype=torch.float64)


@torch.no_grad()
def test_the_cache_moves_only_now_and_then():
    block, cache, moves, place = make_block("rotary"), tr.KVCache(), 0, None
    for token in inputs(1, 400).split(1, 1):
        block(token, cache=cache)
        moves, place = moves + (cache.held()[0].data_ptr() != place), cache.held()[0].data_ptr()
    assert moves <= 9


@torch.no_grad()
def test_rotated_keys_go_straight_into_the_cache():
    block, cache = make_block("rotary"), tr.KVCache()
    block(inputs(2, 5), cache=cache)
    q, k, slot = torch.randn(2, 4, 1, 8).double(), torch.randn(2, 2, 1, 8).double(), cache.key_slot(1)
    assert block.encoding.encode_qk(q, k, None, 5, block.q_norm, block.k_norm, slot)[1] is slot
    assert_close(slot, block.encoding.rotate(block.k_norm(k), offset=5))


@pytest.mark.parametrize("capacity", [3, 10, 8192])
@torch.no_grad()
def test_capacity_changes_nothing(capacity):
    block, x, cache = make_block("dynamic"), inputs(1, 10), tr.KVCache(capacity)
    block(x[:, :9], cache=cache)
    assert_close(block(x[:, 9:], cache=cache), block(x)[:, 9:])


@pytest.mark.parametrize("name", ["rotary", "alibi"])
@torch.no_grad()
def test_a_sliding_window_decodes_in_constant_memory(name):
    block, x, cache = make_block(name, sliding_window=8), inputs(1, 900), tr.KVCache()
    block(x[:, :600], cache=cache)
    sizes = {cache.nbytes}
    for token in x[:, 600:].split(1, 1):
        out = block(token, cache=cache)
        sizes.add(cache.nbytes)
    assert max(sizes) <= 24 * (2 * 2 * 8 + 1) * 8
    assert cache.held()[0].shape[2] == 7
    assert_close(out, block(x)[:, -1:])


def test_gradients_flow_through_the_cache():
    block, x, cache = make_block("rotary"), inputs(1, 6).requires_grad_(), tr.KVCache(16)
    stepped = torch.cat([block(token, cache=cache) for token in x.split(1, 1)], 1)
    with torch.no_grad():
        block(inputs(1, 1), cache=cache)
    assert_close(torch.autograd.grad(stepped.sum(), x), torch.autograd.grad(block(x).sum(), x))


@torch.no_grad()
def test_copy_select_and_reset():
    block, x, cache = make_block("alibi"), inputs(2, 6), tr.KVCache()
    with torch.inference_mode():
        block(x[:, :5], cache=cache)
    expected, branch, rows = block(x)[:, 5:], copy.deepcopy(cache), torch.tensor([1, 1, 0])
    branch.select(rows)
    assert_close(block(x[rows, 5:], cache=branch), expected[rows])
    assert_close(block(x[:, 5:], cache=cache), expected)
    cache.reset()
    assert_close(block(x, cache=cache), block(x))


@torch.no_grad()
def test_a_refused_call_leaves_the_cache_as_it_was():
    block, x, cache = make_block("t5"), inputs(2, 6), tr.KVCache()
    block(x[:, :5], cache=cache)
    with pytest.raises(ValueError, match="new KVCache for a new batch"):
        block(x[:1, 5:], cache=cache)
    with pytest.raises(ValueError, match=r"cache.layer\(i\)"):
        make_block("t5")(x[:, 5:], cache=cache)
    with pytest.raises((TypeError, ValueError)):
        block(x[:, 5:], torch.tensor([5.5]), cache=cache)
    assert_close(block(x[:, 5:], cache=cache), block(x)[:, 5:])


@torch.no_grad()
def test_whole_positions_may_be_followed_by_fractional_ones():
    block, x, cache = make_block("alibi"), inputs(1, 4), tr.KVCache()
    block(x[:, :3], cache=cache)
    assert_close(
        block(x[:, 3:], torch.tensor([2.5]), cache=cache), block(x, torch.tensor([0, 1, 2, 2.5]))[:, 3:]
    )


@pytest.mark.parametrize("name", [name for name in ENCODINGS if name not in ("dynamic", "longrope")])
def test_the_transformer_generates_pads_and_packs(name):
    model = tr.Transformer(50, 32, 4, 2, encoding=ENCODINGS[name](), num_kv_heads=2).double()
    prompt, mask = torch.randint(50, (2, 6)), torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])
    generated = model.generate(prompt, 5, attention_mask=mask)
    rows = [generated[:1, 2:], generated[1:]]
    for row in rows:
        assert torch.equal(model(row)[:, -6:-1].argmax(-1), row[:, -5:])
    packed = model(torch.cat(rows, 1), cu_seqlens=torch.tensor([0, 9, 20]))
    assert_close(packed, torch.cat([model(row) for row in rows], 1))


def test_the_transformer_adds_an_absolute_encoding_once():
    encoding, tokens, calls = tr.SinusoidalEmbedding(32), torch.randint(50, (1, 6)), []
    encoding.register_forward_hook(lambda *arguments: calls.append(arguments))
    tr.Transformer(50, 32, 4, 3, encoding=encoding)(tokens)
    assert len(calls) == 1


def fail(*args):
    raise KeyboardInterrupt


@pytest.mark.parametrize("where", ["layers.1.attention.o_proj", "layers.1.mlp", "head"])
@pytest.mark.parametrize("cached", [0, 8])
@torch.no_grad()
def test_a_step_enters_all_layers_or_none(where, cached):
    model, cache = tr.Transformer(20, 32, 4, 3, encoding=tr.RotaryEmbedding(8)), tr.KVCache()
    tokens = torch.randint(20, (2, 12))
    if cached:
        model(tokens[:, :cached], cache=cache)
    with model.get_submodule(where).register_forward_hook(fail), pytest.raises(KeyboardInterrupt):
        model(tokens[:, cached:].flip(1), cache=cache)
    assert [cache.layer(index).length for index in range(3)] == [cached] * 3
    assert_close(model(tokens[:, cached:], cache=cache), model(tokens)[:, cached:])


@torch.no_grad()
def test_a_reset_reaches_the_layers_that_a_user_holds():
    block, x, cache = make_block("rotary"), torch.randn(1, 6, 32).double(), tr.KVCache()
    held = cache.layer(0)
    block(x.flip(1), cache=held)
    cache.reset()
    assert_close(block(x, cache=held), block(x))
    assert cache.layer(0) is held and cache.length == 6


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
@pytest.mark.parametrize(("capacity", "window"), [(None, None), (32, None), (None, 4)])
@torch.no_grad()
def test_copies_go_on_independently(duplicate, capacity, window):
    model = tr.Transformer(20, 32, 4, 2, encoding=tr.RotaryEmbedding(8), sliding_window=window)
    tokens, cache = torch.randint(20, (3, 1, 9)), tr.KVCache(capacity)
    tokens[:, :, :5] = tokens[0, :, :5]
    model(tokens[0, :, :5], cache=cache)
    branches = [cache, duplicate(cache), duplicate(cache)]
    for index in range(5, 9):
        for row, branch in zip(tokens, branches, strict=True):
            assert_close(model(row[:, index : index + 1], cache=branch), model(row)[:, index : index + 1])
