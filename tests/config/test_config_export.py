"""`to_config`, read back by us and by transformers."""

import json

import pytest
import torch

from torch_rope import ALiBi, RotaryEmbedding, XPos, from_config
from torch_rope.config import to_config
from torch_rope.positions import mrope_axes
from torch_rope.scaling import NTK, DynamicNTK, Linear, Llama3, LongRoPE, Proportional, YaRN

SHORT, LONG = [1 + pair / 50 for pair in range(8)], [1.0 + pair for pair in range(8)]
SAME_RULE = [
    None,
    Linear(4),
    DynamicNTK(2, 64),
    YaRN(4, 64),
    YaRN(4, 256, beta_fast=8, beta_slow=2, truncate=False, attention_factor=1.3),
    Llama3(8, 64, high_freq_factor=2),
    LongRoPE(SHORT, LONG, 64, factor=4),
    Proportional(0.5, 2),
]
EQUIVALENT_RULE = [
    NTK(4),
    YaRN(4, 64, mscale=0.9, mscale_all_dim=0.5, scale_softmax=False),
    LongRoPE(SHORT, LONG, 64, factor=1.3),
]
SIZES = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 8}


@pytest.mark.parametrize("rule", SAME_RULE + EQUIVALENT_RULE, ids=str)
def test_we_read_it_back(rule):
    rope = RotaryEmbedding(16, 500.0, scaling=rule)
    back = from_config(json.loads(json.dumps(to_config(rope))))
    q, k = torch.randn(2, 1, 1, 200, 16)
    torch.testing.assert_close(back(q, k), rope(q, k))
    assert rule not in SAME_RULE or (back.theta, back.scaling) == (500, rule)


@pytest.mark.parametrize("rule", SAME_RULE + EQUIVALENT_RULE, ids=str)
@pytest.mark.parametrize("merge", ["constructor", "update"])
def test_transformers_reads_it_back(rule, merge, tmp_path):
    transformers = pytest.importorskip("transformers")
    if isinstance(rule, Proportional) and transformers.__version__.startswith("4."):
        pytest.skip("transformers 4 has no proportional rule")
    rope = RotaryEmbedding(16, 500.0, scaling=rule)
    if merge == "constructor":
        config = transformers.LlamaConfig(**SIZES, **to_config(rope))
    else:
        config = transformers.LlamaConfig(**SIZES, rope_scaling={"rope_type": "linear", "factor": 9.0})
        config.update(to_config(rope))
    config.save_pretrained(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    theirs = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config)
    for length in (50, 200):
        positions = torch.arange(length)[None]
        expected = [table[..., :8] for table in theirs(torch.zeros(1), positions)]
        for ours in (rope, from_config(tmp_path)):
            torch.testing.assert_close(
                list(ours.cos_sin(positions, length=length)), expected, rtol=0, atol=5e-5
            )


def test_part_of_a_head():
    for head_dim in (22, 44, 98, 128):
        for width in range(2, head_dim, 2):
            assert from_config(to_config(RotaryEmbedding(head_dim, rotary_dim=width))).rotary_dim == width
    transformers = pytest.importorskip("transformers")
    rope = RotaryEmbedding(32, 500.0, rotary_dim=8, scaling=YaRN(4, 64))
    config = transformers.PhiConfig(**SIZES, **to_config(rope))
    theirs = transformers.models.phi.modeling_phi.PhiRotaryEmbedding(config)
    torch.testing.assert_close(theirs.inv_freq, rope.frequencies().float())


@pytest.mark.parametrize("pattern", ["chunked", "interleaved"])
def test_mrope(pattern):
    keys = to_config(rope := RotaryEmbedding(16, axes=mrope_axes((4, 2, 2), pattern)))
    assert keys["rope_scaling"]["mrope_section"] == [4, 2, 2]
    assert from_config(keys).axes == rope.axes


class Slower(Linear):
    pass


@pytest.mark.parametrize(
    ("encoding", "cause"),
    [
        (ALiBi(4), "ALiBi"),
        (XPos(16), "XPos"),
        (RotaryEmbedding(16, interleaved=True), "interleaved=True"),
        (RotaryEmbedding(16, rotary_dim=8, rotary_start=8), "rotary_start=8"),
        (RotaryEmbedding(16, learnable=True), "frequencies"),
        (RotaryEmbedding(4, frequencies=[1, 0.5]), "frequencies"),
        (RotaryEmbedding.axial(16), "frequencies"),
        (RotaryEmbedding(16, axes=mrope_axes((4, 2, 2), "spatial_first")), "axes"),
        (RotaryEmbedding(16, scaling=Slower(2)), "rope_type"),
        (RotaryEmbedding(16, scaling=YaRN(4, 64, mscale_all_dim=1)), "softmax"),
        (RotaryEmbedding(16, rotary_dim=8, scaling=Proportional(0.5)), "rotary_dim=8"),
    ],
)
def test_what_the_keys_cannot_say_is_refused(encoding, cause):
    with pytest.raises(ValueError, match=cause):
        to_config(encoding)
