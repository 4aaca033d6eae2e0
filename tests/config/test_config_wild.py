"""Hard public files are right or refused, also after doing what the refusal says.

The files live outside the repository. The answers are model-labelled, from the models' code where it could
be read, and otherwise from what the file states.
"""

import json
import re
from pathlib import Path

import pytest

from torch_rope import ALiBi, LearnedEmbedding, from_config
from torch_rope.config import describe
from torch_rope.scaling import DynamicNTK, Linear, Llama3, LongRoPE, YaRN

FOLDER = Path(__file__).parents[3] / "shared" / "hf_configs" / "wild"
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="../shared/hf_configs is absent")

# Of the first layer that rotates: head_dim, rotary_dim, theta, interleaved, and the rule with its factor.
ROTARY = {
    "chatglm2-6b": (128, 64, 1e4, True, None),
    "chatglm3-6b-32k": (128, 64, 5e5, True, None),
    "deepseek-v2-chat": (64, 64, 1e4, True, (YaRN, 40)),
    "deepseek-v3-671b-inference": (64, 64, 1e4, True, (YaRN, 40)),
    "deepseek-vl2-tiny": (128, 128, 1e4, False, None),
    "doge-120m-moe": (128, 128, 1e4, False, (DynamicNTK, 4)),
    "eurobert-210m": (64, 64, 2.5e5, False, None),
    "exaone-4.5-33b": (128, 128, 1e6, False, (Llama3, 16)),
    "flux.1-dev-transformer": (128, 128, 1e4, True, None),
    "glm-4-9b": (128, 64, 1e4, True, None),
    "glm-4-9b-chat-1m": (128, 64, 1e8, True, None),
    "glm-4.1v-flat": (128, 64, 1e4, True, None),
    "gte-multilingual-base.abridged": (64, 64, 1.6e5, False, (Linear, 8 ** (2 / 64))),
    "gte-qwen2-7b": (128, 128, 1e6, False, None),
    "internlm2-reward": (128, 128, 1e6, False, None),
    "jina-embeddings-v3": (64, 64, 2e4, False, None),
    "kimi-k2.6": (64, 64, 5e4, True, (YaRN, 64)),
    "laguna-xs.2": (128, 64, 5e5, False, (YaRN, 32)),
    "minicpm3-no-model-type": (32, 32, 1e4, False, (LongRoPE, 1)),
    "minimax-m2.7": (128, 64, 5e6, False, None),
    "nomic-embed-text-v1": (64, 64, 1e3, False, (DynamicNTK, 2)),
    "nomic-embed-text-v1.5": (64, 64, 1e3, False, None),
    "nomic-embed-text-v2-moe": (64, 64, 1e4, False, None),
    "pixtral-12b-params": (128, 128, 1e9, True, None),
    "qwen-image-edit-transformer": (128, 128, 1e4, True, None),
    "trinity-mini": (128, 128, 1e4, False, None),
    "wan2.2-transformer": (128, 128, 1e4, True, None),
}
HALVES = {"interleaved": False}
AFTER_ADVICE = {
    "ling-bailing-moe": (HALVES, (128, 64, 6e5, False, None)),
    "mimo-7b": (HALVES, (128, 128, 6.4e5, False, None)),
    "minicpm-v-2.6": (HALVES, (128, 128, 1e6, False, None)),
    "minicpm-v-4": (HALVES, (128, 128, 1e4, False, (LongRoPE, 1))),
    "minimax-m1": (HALVES, (128, 64, 1e7, False, None)),
    "molmo-7b-d": (HALVES, (128, 128, 1e6, False, None)),
    "nemotron-super-49b": (HALVES, (128, 128, 5e5, False, (Llama3, 8))),
    "qwen-14b-chat": ({"scaling": None}, (128, 128, 1e4, False, None)),
}
REFUSED = {
    "baichuan2-13b": "no key says that the model is rotary",
    "jina-reranker-v2": "add the model_type",
    "llada": "rope=False",
    "nomic-embed-vision": "img_size",
    "qwen3-asr": "pass the language model's own config",
}


def read(name):
    return json.loads((FOLDER / f"{name}.json").read_bytes())


def summary(config, **overrides):
    layers = describe(config, **overrides).layers
    rope = from_config(config, layer=next(i for i, each in enumerate(layers) if each.recipe), **overrides)
    rule = rope.scaling and (type(rope.scaling), rope.scaling.factor)
    return rope.head_dim, rope.rotary_dim, rope.theta, rope.interleaved, rule


def test_every_file_has_an_answer():
    listed = {*ROTARY, *AFTER_ADVICE, *REFUSED, "dnabert-2"}
    assert listed == {path.stem for path in FOLDER.glob("*.json")}


@pytest.mark.parametrize("name", ROTARY)
def test_rotary(name):
    assert summary(read(name)) == ROTARY[name]


@pytest.mark.parametrize("name", AFTER_ADVICE)
def test_right_after_the_advised_override(name):
    overrides, expected = AFTER_ADVICE[name]
    with pytest.raises(ValueError, match=f"pass {next(iter(overrides))}=$"):
        from_config(read(name))
    assert summary(read(name), **overrides) == expected


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.parametrize("overrides", [{}, HALVES, HALVES | {"theta": 1e4, "head_dim": 128}])
def test_refused_whatever_is_passed(name, overrides):
    with pytest.raises(ValueError, match=REFUSED[name]) as refusal:
        from_config(read(name), **overrides)
    assert not re.search(r"pass \w+=", str(refusal.value))


def test_right_after_other_advice():
    table = from_config(read("jina-reranker-v2") | {"model_type": "xlm-roberta"})
    assert isinstance(table, LearnedEmbedding) and table.weight.shape == (1026, 768)
    rope = from_config(read("qwen3-asr")["thinker_config"]["text_config"])
    assert (rope.head_dim, rope.theta, rope.interleaved, rope.axes[:4]) == (128, 1e6, False, (0, 1, 2, 0))


def test_alibi():
    assert repr(from_config(read("dnabert-2"))) == repr(ALiBi(12))


def test_layers_that_do_not_rotate():
    assert from_config(read("exaone-4.5-33b"), layer="full_attention") is None
    assert from_config(read("minimax-m1"), layer=0, **HALVES) is None
