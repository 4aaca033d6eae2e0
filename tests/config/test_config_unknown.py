"""Nothing is guessed: not the kind of encoding, and not the meaning of a key."""

import re

import pytest

from torch_rope import ALiBi, Attention, LatentAttention, from_config
from torch_rope.config import describe
from torch_rope.scaling import DynamicNTK

SIZES = {"hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 2}
ROTARY = SIZES | {"rope_theta": 500.0}
LLAMA = ROTARY | {"model_type": "llama"}
YARN = {"rope_type": "yarn", "factor": 4.0}
NOMIC = {"model_type": "nomic_bert", "n_embd": 256, "n_head": 4, "rotary_emb_base": 500}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({}, "no key says"),
        (SIZES, "no key says"),
        (SIZES | {"position_embedding_type": "absolute"}, "no key says"),
        (SIZES | {"model_type": "baichuan"}, "no key says"),
        (SIZES | {"model_type": "beit", "patch_size": 14}, "patch_size=14"),
        (ROTARY | {"model_type": "sapiens2", "patch_size": 16}, "patch_size=16"),
        (ROTARY | {"model_type": "qwen2_vl", "patch_size": 14}, "patch_size=14"),
        ({"_class_name": "LTXVideoTransformer3DModel", "attention_head_dim": 128}, "diffusers"),
        ({"general.architecture": "llama", "llama.rope.freq_base": 5e5}, "GGUF"),
        ({"qwen2.rope.freq_base": 1e6}, "GGUF"),
        (ROTARY | {"position_embedding_type": "absolute"}, "position_embedding_type='absolute'"),
        (ROTARY | {"rope": False}, "rope=False"),
        (ROTARY | {"rotary_dim": 0}, "rotary_dim=0"),
        (ROTARY | {"model_type": "new", "axes_dims_rope": [16, 24, 24]}, "axes_dims_rope"),
        (ROTARY | {"model_type": "new", "rope_local_base_freq": 50}, "rope_local_base_freq=50"),
        (ROTARY | {"model_type": "new", "layer_types": ["sliding_attention", "full_attention"]}, "layer"),
        (LLAMA | {"alibi": True}, "alibi=True"),
        (LLAMA | {"use_rope": False}, "use_rope=False"),
        (LLAMA | {"rope_thetha": 5.0}, "rope_thetha=5.0"),
        (LLAMA | {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        (LLAMA | {"position_embedding_type": "alibi"}, "'alibi'"),
        ({"model_type": "deepseek_v3", "qk_rope_head_dim": 0}, "qk_rope_head_dim=0"),
        ({"model_type": "gpt2", "rotary_emb_fraction": 0.5}, "rotary_emb_fraction=0.5"),
        ({"model_type": "gpt2", "use_position_embeddings": False}, "use_position_embeddings=False"),
        ({"model_type": "bert", "rope_theta": 1e4}, "rope_theta"),
        ({"model_type": "esm", "position_embedding_type": "relative_key"}, "relative_key"),
        ({"model_type": "t5", "position_encoding_type": "ALiBi"}, "ALiBi"),
        (NOMIC | {"img_size": 224, "vocab_size": 8}, "img_size=224"),
        (NOMIC | {"rotary_emb_fraction": 0, "n_positions": 512}, "LearnedEmbedding"),
    ],
)
def test_no_override_is_advised_or_obeyed_where_the_kind_is_in_doubt(config, cause):
    for overrides in ({}, {"interleaved": False}, {"interleaved": False, "theta": 1e4, "head_dim": 64}):
        with pytest.raises(ValueError, match=re.escape(cause)) as refusal:
            from_config(config, **overrides)
        assert not re.search(r"pass \w+=", str(refusal.value))


@pytest.mark.parametrize(
    ("config", "cause", "fix"),
    [
        (LLAMA | {"rope_interleaved": True}, "rope_interleaved=True", {"interleaved": True}),
        (LLAMA | {"rotary_pct": 0.25}, "rotary_pct=0.25", {"rotary_dim": 16}),
        (LLAMA | {"rotary_emb_base": 9}, "rotary_emb_base=9", {"theta": 9}),
        (LLAMA | {"rope_ratio": 4}, "rope_ratio=4", {"scaling": None}),
        (LLAMA | {"rope_scaling": YARN | {"attn_factor": 0.9}}, "attn_factor=0.9", {"scaling": None}),
        (LLAMA | {"rope_scaling": YARN | {"apply_yarn_scaling": False}}, "apply_yarn", {"scaling": None}),
        (
            LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 1, "alpha": 9}},
            "alpha=9",
            {"scaling": None},
        ),
        (LLAMA | {"partial_rotary_factor": 0.5, "auto_map": {"A": "b.C"}}, "its own", {"rotary_dim": 32}),
        ({"model_type": "llava", "text_config": LLAMA, "rope_scaling": YARN}, "top level", {"scaling": None}),
        ({"model_type": "llava", "text_config": LLAMA, "rope_theta": 9}, "top level", {"theta": 9}),
        (ROTARY | {"kv_channels": 32}, "kv_channels=32", {"head_dim": 32}),
        (ROTARY | {"qk_rope_head_dim": 32}, "adjacent", {"interleaved": True}),
        (ROTARY | {"architectures": ["NewForCausalLM"]}, "adjacent", {"interleaved": True}),
    ],
)
def test_a_key_that_went_unread_names_the_argument_that_it_is_about(config, cause, fix):
    [(name, value)] = fix.items()
    with pytest.raises(ValueError, match=f"{re.escape(cause)}.*pass {name}="):
        from_config(config)
    assert getattr(from_config(config, **fix), name) == value


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (NOMIC | {"rotary_scaling_factor": 2, "rope_parameters": YARN}, "contradicts"),
        ({"model_type": "llama", "dim": 2048, "n_heads": 32}, "dim=2048"),
        (LLAMA | {"rope_scaling": {"rope_type": "default", "mrope_section": [8, 12, 12]}}, "mrope_section"),
        ({"model_type": "qwen2_vl_text", "rope_scaling": {"mrope_interleaved": True}}, "mrope_interleaved"),
        ({"model_type": "gemma3_text", "rope_parameters": YARN | {"full_attention": {}}}, "which layers"),
    ],
)
def test_other_keys_that_would_be_dropped(config, cause):
    with pytest.raises(ValueError, match=cause):
        from_config(config)


def test_an_unknown_family_has_no_default_theta():
    with pytest.raises(ValueError, match="pass theta="):
        from_config(SIZES | {"model_type": "new", "position_embedding_type": "rope"}, interleaved=False)


def test_attention_does_not_drop_the_scaling_of_queries():
    with pytest.raises(ValueError, match="llama_4_scaling_beta"):
        Attention.from_config(LLAMA | {"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}})


def test_attention_refuses_what_from_config_does():
    for config in (SIZES, LLAMA | {"alibi": True}, ROTARY | {"qk_rope_head_dim": 32}):
        with pytest.raises(ValueError, match=r"no key says|alibi=True"):
            Attention.from_config(config)


@pytest.mark.parametrize(
    "extra",
    [
        {"rope_interleaved": False, "rotary_pct": 1.0, "rotary_emb_base": 500, "rope_ratio": 1},
        {"alibi": False, "use_mrope": False, "rotary_emb_scale_base": None},
        {"position_embedding_type": "rope", "use_rotary_pos_emb": True},
        {"vision_rope_theta": 9.0, "properties": "x", "post_norm": True},
        {"partial_rotary_factor": 0.5},
    ],
)
def test_keys_that_change_nothing(extra):
    assert describe(LLAMA | extra) == describe(LLAMA)


def test_no_model_type_follows_llama_if_it_is_rotary_in_transformers_spelling():
    assert describe(ROTARY).layers == describe(LLAMA).layers
    assert describe(SIZES | {"position_embedding_type": "rotary"}).recipe().settings["theta"] == 1e4
    assert Attention.from_config(ROTARY).encoding.theta == 500.0


def test_the_class_stands_in_for_a_missing_model_type():
    assert from_config(ROTARY | {"architectures": ["CohereForCausalLM"]}).interleaved


def test_nomics_own_keys():
    assert from_config(NOMIC | {"rotary_emb_fraction": 0}) is None
    half = from_config(NOMIC | {"rotary_emb_fraction": 0.5})
    assert (half.head_dim, half.rotary_dim, half.theta) == (64, 32, 500.0)
    assert from_config(NOMIC | {"rotary_scaling_factor": 2, "n_positions": 8192}).scaling == DynamicNTK(
        2, 2048
    )


@pytest.mark.parametrize("model_type", ["bert", "mosaic_bert", None])
def test_bert_with_alibi(model_type):
    config = SIZES | {"alibi_starting_size": 512, "position_embedding_type": "absolute"}
    assert repr(from_config(config | {"model_type": model_type})) == repr(ALiBi(4))


def test_deepseek_without_latent_attention_rotates_as_llama_does():
    config = ROTARY | {"model_type": "deepseek_v2", "use_mla": False, "qk_rope_head_dim": 0}
    assert describe(config).layers == describe(LLAMA).layers
    with pytest.raises(ValueError, match="would not reproduce"):
        LatentAttention.from_config(config)
