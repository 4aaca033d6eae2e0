"""Published configs against answers measured from transformers. They live outside the repository."""

import json
from pathlib import Path

import pytest
import torch

from torch_rope import from_config
from torch_rope.config import describe

FOLDER = Path(__file__).parents[3] / "shared" / "hf_configs"
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="../shared/hf_configs is absent")
FILES = sorted(FOLDER.glob("*/*/config*.json"))

# Where the file states a value that transformers drops, or transformers cannot load it: theta and width.
FROM_THE_FILE = {
    "dbrx-instruct": (500_000, 128),
    "dbrx-loadable": (500_000, 128),
    "fuyu-8b": (25_000, 32),
    "chatglm3-6b": (10_000, 64),
    "glm-4-9b-chat": (5_000_000, 64),
}
REFUSED = {"phi-3-small": "interleaved=", "qwen-7b": "scaling="}


def assert_frequencies(actual, expected):
    torch.testing.assert_close(actual, torch.as_tensor(expected, dtype=torch.float64), rtol=1e-5, atol=0)


def plain(theta, width):
    return theta ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)


def assert_matches(rope, expected):
    assert (rope.head_dim, rope.rotary_dim) == (expected["head_dim"], expected["rotary_dim"])
    assert rope.interleaved == (expected["layout"] == "interleaved")
    assert rope.rotary_start == (rope.head_dim - rope.rotary_dim) * (expected["rotated_channels"] == "last")
    assert rope.theta == expected["theta"]
    assert rope.attention_factor == pytest.approx(expected["attention_factor"])
    assert rope.softmax_scale_factor == pytest.approx(expected["softmax_scale_factor"])
    assert list(rope.axes or ()) == expected.get("mrope_axis_of_pair", [])
    assert_frequencies(rope.frequencies(), expected["inv_freq"])
    if long := expected.get("long"):
        assert_frequencies(rope.frequencies(long["seq_len"]), long["inv_freq"])


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_published_config(path):
    name, answer = path.parent.name, json.loads(path.with_name("expected.json").read_bytes())
    if name in REFUSED:
        with pytest.raises(ValueError, match=REFUSED[name]):
            from_config(path)
        return
    description = describe(path)
    assert description.kind == answer["kind"]
    if answer["kind"] != "rotary":
        assert (from_config(path) is None) == (answer["kind"] == "none")
        return
    if name in FROM_THE_FILE:
        assert_frequencies(from_config(path).frequencies(), plain(*FROM_THE_FILE[name]))
        assert from_config(path).interleaved == ("glm" in name)
        return

    expected = answer.get("proxy", answer)["rotary"]
    if name == "olmo-3-other-theta":
        expected["sliding_attention"] |= {"theta": 1e6, "inv_freq": plain(1e6, 128)}
    if name == "phi-3.5-moe":
        config = json.loads(path.with_name("config.json").read_bytes())
        expected["default"]["long"]["inv_freq"] = plain(1e4, 128) / torch.tensor(
            config["rope_scaling"]["long_factor"]
        )

    unrotated = [index for index, layer in enumerate(description.layers) if layer.recipe is None]
    assert unrotated == answer.get("layers_without_rope", [])
    if "default" in expected:
        layer = min(set(range(description.depth)) - set(unrotated)) if unrotated else None
        assert_matches(from_config(path, layer=layer), expected["default"])
    else:
        assert [layer.rope_label for layer in description.layers] == answer["layer_types"]
        for label, entry in expected.items():
            assert_matches(from_config(path, layer=label), entry)
            assert_matches(from_config(path, layer=answer["layer_types"].index(label)), entry)


@pytest.mark.parametrize(
    ("preset", "published"),
    [
        ("deepseek-v3", "real/deepseek-v3"),
        ("gemma-3-4b", "real/gemma-3-4b"),
        ("gpt2", "real/gpt2"),
        ("llama-2-7b", "real/llama-2-7b"),
        ("llama-3.1-8b", "real/llama-3.1-70b"),
        ("mistral-7b", "real/mistral-7b-v0.1"),
        ("qwen2.5-vl-7b", "real/qwen2.5-vl-7b"),
        ("qwen3-8b", "real/qwen3-8b"),
        ("qwen3-8b-yarn", "edited/qwen3-8b-yarn"),
    ],
)
def test_a_preset_means_what_the_published_file_does(preset, published):
    assert describe(preset).layers[:6] == describe(FOLDER / published).layers[:6]


def test_the_phi_preset_rounds_only_float32_noise():
    ours, published = from_config("phi-3.5-mini"), from_config(FOLDER / "real/phi-3.5-mini")
    for length in (4096, 4097):
        assert_frequencies(ours.frequencies(length), published.frequencies(length))
