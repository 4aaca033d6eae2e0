"""The publishers' own formats."""

import json
import math

import pytest
import torch

from torch_rope import from_config
from torch_rope.config import describe
from torch_rope.scaling import Llama3, YaRN

SIZES = {"dim": 4096, "n_heads": 32, "n_layers": 8}
META = SIZES | {"multiple_of": 256, "norm_eps": 1e-5}
LLAMA_3_1 = META | {"rope_theta": 5e5, "use_scaled_rope": True}
MISTRAL = SIZES | {"head_dim": 160, "hidden_dim": 14336, "norm_eps": 1e-5, "rope_theta": 1e6}
YARN = {"factor": 16, "original_max_position_embeddings": 16384, "alpha": 2, "beta": 30}
DEEPSEEK = SIZES | {"inter_dim": 18432, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}


def test_scores_are_those_of_complex_multiplication(tmp_path):
    (tmp_path / "params.json").write_text(json.dumps(META))
    x = torch.randn(1, 1, 5, 128, dtype=torch.float64)
    angles = torch.arange(5)[:, None] * 1e4 ** -(torch.arange(64, dtype=torch.float64) / 64)
    expected = torch.view_as_complex(x.view(1, 1, 5, 64, 2)) * torch.exp(1j * angles)
    torch.testing.assert_close(from_config(tmp_path).rotate(x), torch.view_as_real(expected).flatten(-2))


def test_config_json_comes_first_in_a_folder_with_both(tmp_path):
    (tmp_path / "params.json").write_text(json.dumps(MISTRAL))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral"}))
    assert not from_config(tmp_path).interleaved and from_config(tmp_path / "params.json").interleaved


def test_metas_scaling():
    assert from_config(LLAMA_3_1).scaling == from_config("llama-3.1-8b").scaling == Llama3(8.0)
    assert from_config(LLAMA_3_1 | {"use_scaled_rope": False}).scaling is None
    with pytest.raises(ValueError, match=r"Llama3\(32\.0\).*pass scaling="):
        from_config(LLAMA_3_1 | {"dim": 2048})
    small = from_config(LLAMA_3_1 | {"dim": 2048}, scaling=Llama3(32.0))
    assert (small.head_dim, small.theta, small.interleaved) == (64, 5e5, True)


def test_llama_4():
    scout = LLAMA_3_1 | {"nope_layer_interval": 4, "moe_args": {"num_experts": 16}}
    assert [index for index, layer in enumerate(describe(scout).layers) if layer.recipe is None] == [3, 7]
    assert from_config(scout, layer=0).scaling == Llama3(16.0, high_freq_factor=1.0)


@pytest.mark.parametrize(("apply_scale", "factor"), [(False, 1.0), (True, 1 + 0.1 * math.log(16))])
def test_mistrals_yarn(apply_scale, factor):
    config = MISTRAL | {"yarn": YARN | {"apply_scale": apply_scale}, "llama_4_scaling": {"beta": 0.1}}
    rope, expected = from_config(config), YaRN(16, 16384, beta_fast=30, beta_slow=2)
    assert (rope.head_dim, rope.interleaved, rope.softmax_scale_factor) == (160, True, 1.0)
    assert rope.attention_factor == pytest.approx(factor)
    assert torch.equal(rope.frequencies(), from_config(MISTRAL, scaling=expected).frequencies())
    assert any("scales queries" in note for note in describe(config).recipe().notes)


def test_deepseek_means_what_its_transformers_config_does():
    assert describe(DEEPSEEK).recipe() == describe("deepseek-v3").recipe()
    assert from_config(DEEPSEEK | {"max_seq_len": 4096}).scaling is None
    lite = from_config(DEEPSEEK | {"mscale": 0.707})
    assert lite.attention_factor == 1.0
    assert lite.softmax_scale_factor == pytest.approx((1 + 0.0707 * math.log(40)) ** 2)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (MISTRAL | {"rope_theta": None}, "1e4 for 7B v0.1.*pass theta="),
        (MISTRAL | {"yarn": YARN | {"gamma": 2}}, "gamma=2"),
        (MISTRAL | {"yarn": YARN, "qk_rope_head_dim": 64}, "apply_scale"),
        (MISTRAL | {"nope": "rope,nope"}, "nope="),
        (META | {"use_hf_rope": True}, "use_hf_rope=True"),
        (LLAMA_3_1 | {"rope_scale_factor": 32}, "rope_scale_factor=32"),
        (SIZES | {"hidden_dim": 3072, "sinusoidal_pos_embds": False}, "no key says that the model is rotary"),
        (SIZES | {"rope_theta": 1e4}, "pass interleaved="),
    ],
)
def test_what_the_file_does_not_determine(config, cause):
    with pytest.raises(ValueError, match=cause):
        from_config(config)
