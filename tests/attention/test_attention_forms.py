"""Attention blocks against transformers' own, and linear attention against its formula."""

import oracle
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import torch_rope as tr
from torch_rope import scaling

SMALL = {
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_hidden_layers": 1,
    "intermediate_size": 8,
    "vocab_size": 300,
}


def stock_attention(model_type, x, **settings):
    """The state dict of a transformers model's first attention, and its output for `x`."""
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(model_type, **SMALL, **settings)
    model = transformers.AutoModel.from_config(config).eval()
    block, outputs = model.layers[0].self_attn, []
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.layers[0].input_layernorm = torch.nn.Identity()
    block.register_forward_hook(lambda module, inputs, output: outputs.append(output[0]))
    model(inputs_embeds=x)
    return config, block.state_dict(), outputs[0]


def decode(block, x, prefill):
    cache = tr.KVCache()
    with torch.no_grad():
        steps = [block(piece, cache=cache) for piece in (x[:, :prefill], *x[:, prefill:].split(1, 1))]
    return torch.cat(steps, 1), cache


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("llama", {}), ("qwen2", {}), ("qwen3", {"head_dim": 16}), ("mistral", {"sliding_window": 5})],
)
def test_transformers_weights_give_the_same_output(model_type, settings):
    x = torch.randn(2, 20, 32)
    config, weights, expected = stock_attention(model_type, x, num_key_value_heads=2, **settings)
    block = tr.Attention.from_config(config)
    block.load_state_dict(weights)
    assert_close(block(x), expected, atol=1e-4, rtol=1e-4)
    assert_close(decode(block, x, 7)[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "q_rank"), [("deepseek_v3", None), ("deepseek_v3", 12), ("deepseek_v2", 12)]
)
def test_latent_attention_matches_deepseek(model_type, q_rank):
    if model_type == "deepseek_v2":  # 4.57 leaves out the factor that YaRN puts on this model's softmax
        pytest.importorskip("transformers", "5.0")
    x = torch.randn(2, 80, 32)
    yarn = {
        "rope_type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 16,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    }
    sizes = {
        "kv_lora_rank": 10,
        "q_lora_rank": q_rank,
        "qk_nope_head_dim": 6,
        "qk_rope_head_dim": 8,
        "v_head_dim": 5,
    }
    config, weights, expected = stock_attention(
        model_type,
        x,
        first_k_dense_replace=1,
        num_key_value_heads=4,
        max_position_embeddings=64,
        rope_scaling=yarn,
        **sizes,
    )
    block = tr.LatentAttention.from_config(config)
    block.load_state_dict(weights)
    assert_close(block(x), expected, atol=1e-4, rtol=1e-4)
    for prefill in (3, 70):
        decoded, cache = decode(block, x, prefill)
        assert_close(decoded, expected, atol=1e-4, rtol=1e-4)
        assert [tuple(held.shape) for held in cache.held()] == [(2, 1, 80, 10 + 8)]


@pytest.mark.parametrize("name", ["none", "learned", "dynamic", "alibi"])
def test_latent_attention_decodes_and_pads_with_other_encodings(name):
    sizes = {"kv_rank": 10, "content_dim": 6, "rope_dim": 8, "value_dim": 5}
    block = tr.LatentAttention(32, 4, encoding=oracle.ENCODINGS[name](), causal=True, **sizes).double()
    x = torch.randn(1, 12, 32, dtype=torch.float64)
    assert_close(decode(block, x, 4)[0][:, -1], block(x)[:, -1])
    assert_close(block(x, attention_mask=(torch.arange(12) >= 3)[None])[:, 3:], block(x[:, 3:]))


def linear_by_formula(block, x):
    q, k, v = (
        project(x).unflatten(-1, (4, 8)).transpose(1, 2)
        for project in (block.q_proj, block.k_proj, block.v_proj)
    )
    q, k, seq = F.elu(q) + 1, F.elu(k) + 1, x.shape[1]
    turned_q, turned_k = (
        oracle.rotate(side, torch.arange(seq), oracle.plain_frequencies(8)) for side in (q, k)
    )
    visible = torch.ones(seq, seq).tril() if block.causal else 1
    heads = (turned_q @ turned_k.mT * visible) @ v / (q @ k.mT * visible).sum(-1, keepdim=True)
    return block.o_proj(heads.transpose(1, 2).flatten(2))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("seq", [1, 64, 150])
def test_linear_attention_matches_roformers_formula(causal, seq):
    block = tr.LinearAttention(32, 4, encoding=tr.RotaryEmbedding(8), causal=causal).double()
    x = torch.randn(2, seq, 32, dtype=torch.float64, requires_grad=True)
    actual, expected = block(x), linear_by_formula(block, x)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual.sum(), x), torch.autograd.grad(expected.sum(), x))
    padded = block(F.pad(x, (0, 0, 3, 2), value=1.0), attention_mask=F.pad(torch.ones(2, seq), (3, 2)))
    assert padded.isfinite().all()
    assert_close(padded[:, 3:-2], expected)
    packed = block(torch.cat((x[0], x[1, :1], x[1])), cu_seqlens=torch.tensor([0, seq, seq + 1, 2 * seq + 1]))
    assert_close(torch.stack((packed[:seq], packed[-seq:])), expected)


@pytest.mark.parametrize("causal", [False, True])
def test_packed_linear_attention_keeps_documents_apart_across_chunks(causal):
    block = tr.LinearAttention(32, 4, encoding=tr.RotaryEmbedding(8), causal=causal)
    lengths = [20_000, 3, 0, 29, 64, 128, 1, 200, 63, 5]
    x = torch.randn(1, sum(lengths), 32) + 1
    packed = block(x, cu_seqlens=torch.tensor([0, *lengths]).cumsum(0))
    block.double()
    for actual, document in list(zip(packed.split(lengths, 1), x.split(lengths, 1), strict=True))[1:]:
        assert_close(actual, linear_by_formula(block, document.double()).float(), atol=2e-6, rtol=1e-5)


def test_linear_attention_decodes_from_a_fixed_state():
    block = tr.LinearAttention(32, 4, encoding=tr.RotaryEmbedding(8), causal=True).double()
    x = torch.randn(2, 90, 32, dtype=torch.float64)
    decoded, cache = decode(block, x, 70)
    assert_close(decoded, linear_by_formula(block, x))
    assert cache.nbytes == 2 * 4 * 8 * 9 * 8


def test_encodings_that_a_form_cannot_use_are_refused():
    for encoding in (tr.ALiBi(4), tr.RotaryEmbedding(8, scaling=scaling.DynamicNTK(2, 8))):
        with pytest.raises(ValueError, match="keeps only sums"):
            tr.LinearAttention(32, 4, encoding=encoding)
    with pytest.raises(ValueError, match="would not reproduce"):
        tr.LatentAttention.from_config("qwen3-8b")
    with pytest.raises(ValueError, match="needs whole keys"):
        tr.LatentAttention(32, 4, encoding=tr.ShawRelative(64, 4))
