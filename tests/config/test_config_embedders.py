"""Embedding and speech models that choose their encoding with a key of their own."""

import pytest
import torch

from torch_rope import ALiBi, from_config
from torch_rope.config import describe

SIZES = {"hidden_size": 96, "num_attention_heads": 12}


def test_bert_that_says_alibi():
    assert repr(from_config({"model_type": "bert", "position_embedding_type": "alibi", **SIZES})) == repr(
        ALiBi(12)
    )


def test_xlm_roberta_that_says_rotary():
    config = {"model_type": "xlm-roberta", "position_embedding_type": "rotary", **SIZES}
    rope = from_config(config | {"rotary_emb_base": 2e4})
    assert (rope.head_dim, rope.theta, rope.interleaved) == (8, 2e4, False)
    with pytest.raises(ValueError, match="position_embedding_type='rotary'"):
        from_config(config)


def test_gtes_own_ntk():
    config = {
        "model_type": "new",
        "architectures": ["NewModel"],
        "head_dim": 64,
        "rope_theta": 2e4,
        "rope_scaling": {"type": "ntk", "factor": 8.0},
    }
    expected = (2e4 * 8) ** -(torch.arange(0, 64, 2).double() / 64) / 8 ** (2 / 64)
    torch.testing.assert_close(
        from_config(config | {"position_embedding_type": "rope"}).frequencies(), expected
    )


@pytest.mark.parametrize("model_type", ["wav2vec2-conformer", "wav2vec2-bert"])
def test_conformers(model_type):
    transformers = pytest.importorskip("transformers")
    settings = {"position_embeddings_type": "rotary", "rotary_embedding_base": 500, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **settings, intermediate_size=8)
    encoder, x = transformers.AutoModel.from_config(config).encoder, torch.randn(1, 20, 96)
    expected = encoder.layers[0].self_attn._apply_rotary_embedding(x, encoder.embed_positions(x))
    torch.testing.assert_close(
        from_config(config).rotate(x.view(1, 20, 12, 8), seq_dim=1).flatten(2), expected
    )
    assert "before the q and k" in describe(config).recipe().notes[0]
    with pytest.raises(ValueError, match="position_embeddings_type='relative"):
        from_config({"model_type": model_type})


def test_an_audio_tower():
    config = {"model_type": "glmasr", "audio_config": {"hidden_size": 64, "num_attention_heads": 2}}
    rope = from_config(config, stack="audio")
    assert (rope.head_dim, rope.rotary_dim) == (32, 16)
    whisper = {"model_type": "whisper"}
    assert describe(config | {"audio_config": whisper}, stack="audio").kind == "sinusoidal"
