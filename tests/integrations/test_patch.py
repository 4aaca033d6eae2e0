import copy
import subprocess
import sys
from unittest import mock

import pytest
import torch
from tiny_models import (
    TOKENS,
    assert_close,
    assert_differ,
    causal_lm,
    fingerprint,
    generated_logits,
    gpt2,
    gradients,
    left_padded,
    output,
    randomize,
    real_model,
    transformers,
)

from scripts.sweep_patch import TOLERANCE, compare, small_model
from torch_rope.integrations import patch, rotary_functions, unpatch

# One for each way in which transformers lays out its tables, pairs its channels or shares out its settings.
SPREAD = """llama gpt_neox phi cohere glm gpt_oss deepseek_v2 deepseek_v3 deepseek_v4 llama4_text gptj
    nanochat gemma3_text gemma4_text granite_swa olmo2 ernie4_5 qwen3_5_text recurrent_gemma falcon phimoe"""
ORIGINAL = {"original_max_position_embeddings": 16}
RULES = [
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "dynamic", "factor": 4.0},
    {"rope_type": "yarn", "factor": 4.0, **ORIGINAL},
    {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    {"rope_type": "longrope", "factor": 4.0, "short_factor": [1.5] * 8, "long_factor": [4.0] * 8, **ORIGINAL},
]


def count_kernel_calls():
    return mock.patch.object(rotary_functions, "rotate", wraps=rotary_functions.rotate)


@pytest.mark.parametrize("model_type", SPREAD.split())
def test_same_logits_from_our_kernel(model_type):
    outcome = compare(small_model(model_type))
    assert outcome.error < TOLERANCE and outcome.kernel_calls and outcome.restored
    assert not outcome.report.left and "measured" not in str(outcome.report)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["rope_type"])
def test_scaled_models_match_a_fresh_stock_model_at_every_length(rule):
    stock = causal_lm(rope_parameters={"rope_theta": 100.0, **rule}, max_position_embeddings=64)
    model = copy.deepcopy(stock)
    assert "measured" not in str(patch(model))
    for start in (200, 60, 0, 8):  # a stock model would remember the longer call
        positions = torch.arange(10) + torch.tensor([[0], [start]])
        expected = output(copy.deepcopy(stock), TOKENS[:, :10], position_ids=positions)
        assert_close(output(model, TOKENS[:, :10], position_ids=positions), expected, 3e-4)


def test_far_positions_are_exact_and_a_cast_does_no_damage():
    stock = causal_lm().bfloat16().float()
    model = causal_lm()
    patch(model)
    model.bfloat16().float()
    far = {"position_ids": torch.arange(20)[None] + 10_000_000}
    assert_close(output(model, **far), output(model))
    assert_differ(output(stock, **far), output(stock))
    assert "rounded" in str(patch(stock))
    assert torch.equal(output(stock, **far), output(model, **far))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes_and_autocast(dtype):
    model = causal_lm()
    expected = output(model)
    patch(model.to(dtype))
    with count_kernel_calls() as kernel:
        assert_close(output(model), expected.to(dtype), 0.25)
    assert kernel.call_count == 2
    with torch.autocast("cpu"):
        assert_close(output(model.float()).float(), expected, 0.25)


def test_a_model_built_on_meta_is_repaired():
    stock = causal_lm()
    with torch.device("meta"):
        model = type(stock)(stock.config).eval()
        patch(model)
    model.to_empty(device="cpu").load_state_dict(stock.state_dict())
    assert_close(output(model), output(stock))


def test_qwen2_vl_with_an_image():
    text = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 128}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 1}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    vision = {"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 2}
    ids = {"image_token_id": 5, "video_token_id": 6, "vision_start_token_id": 4, "vision_end_token_id": 7}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision, **ids)
    model = randomize(transformers.Qwen2VLForConditionalGeneration(config))
    tokens = torch.tensor([[10, 4, *[5] * 6, 7, 11, 12]])
    image = {"pixel_values": torch.randn(24, 24), "image_grid_thw": torch.tensor([[1, 4, 6]])}
    image["mm_token_type_ids"] = (tokens == 5).int()
    expected = output(model, tokens, **image)
    assert_differ(output(model, tokens, **image, position_ids=torch.arange(11)[None]), expected)
    assert not patch(model).left
    with count_kernel_calls() as kernel:
        assert_close(output(model, tokens, **image), expected)
    assert kernel.call_count == 4


def test_modernbert():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
    config = transformers.ModernBertConfig(**sizes, **ids, vocab_size=128, local_attention=8)
    outcome = compare(randomize(transformers.ModernBertForMaskedLM(config)))
    assert outcome.error < TOLERANCE and outcome.kernel_calls == 3


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}])
def test_generation_with_left_padding(options):
    model = causal_lm(num_key_value_heads=2)
    expected = generated_logits(model, left_padded(), **options)
    patch(model)
    assert_close(generated_logits(model, left_padded(), **options), expected)


def test_unpatch_restores_exactly_and_repeats_are_harmless():
    model = causal_lm()
    before, expected = fingerprint(model), output(model)
    first = str(patch(model))
    patched = fingerprint(model)
    assert str(patch(model)) == first and fingerprint(model) == patched
    assert "model.layers.*.self_attn (2 modules): fused kernel" in first
    assert len(unpatch(model).changed) == 3 and not unpatch(model).changed
    assert fingerprint(model) == before and torch.equal(output(model), expected)


def test_other_models_and_module_globals_are_untouched():
    model = causal_lm()
    other = type(model)(model.config).eval()
    home = sys.modules[type(model).__module__]
    before, names = fingerprint(other), dict(vars(home))
    patch(model)
    with count_kernel_calls() as kernel:
        output(other)
    assert not kernel.called and fingerprint(other) == before and vars(home) == names


def test_offloaded_layers_use_the_kernel():
    accelerate = pytest.importorskip("accelerate")
    model = causal_lm()
    expected = output(model)
    accelerate.cpu_offload(model, "cpu")
    for change, calls in ((patch, 2), (unpatch, 0)):
        change(model)
        with count_kernel_calls() as kernel:
            assert_close(output(model), expected)
        assert kernel.call_count == calls


def test_an_unknown_function_is_left_and_gets_exact_tables():
    model = causal_lm()
    home = sys.modules[type(model).__module__]

    def scale_only(q, k, cos, sin):
        return q * cos[:, None], k * sin[:, None]

    with mock.patch.object(home, "apply_rotary_pos_emb", scale_only):
        expected, report = output(model), patch(model)
        assert_close(output(model), expected)
    assert "not a rotation" in report.left["model.layers.0.self_attn"]


def test_frequencies_that_no_config_explains_are_measured():
    model = causal_lm()

    class OddRotaryEmbedding(type(model.model.rotary_emb)):
        def __init__(self, config):
            super().__init__(config)
            self.inv_freq, self.attention_scaling = self.inv_freq.flip(0), 1.25

    model.model.rotary_emb = OddRotaryEmbedding(model.config)
    outcome = compare(model)
    assert outcome.error < TOLERANCE and outcome.kernel_calls == 2 and "measured" in str(outcome.report)


def _edited_frequencies():
    model = causal_lm()
    model.model.rotary_emb.inv_freq /= 4
    return model


def _learned_frequencies():
    model = causal_lm()
    model.model.rotary_emb.inv_freq = torch.nn.Parameter(model.model.rotary_emb.inv_freq)
    return model


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (gpt2, "no module that makes rotary tables"),
        (lambda: torch.nn.MultiheadAttention(8, 2), "use swap"),
        (_edited_frequencies, "inv_freq is not the one that its config gives"),
        (_learned_frequencies, "learned"),
    ],
)
def test_a_refused_model_is_left_as_it_was(build, reason):
    model = build()
    before = fingerprint(model)
    with pytest.raises(ValueError, match=reason):
        patch(model)
    assert fingerprint(model) == before


def test_an_old_transformers_is_named():
    model = causal_lm()
    with (
        mock.patch.object(sys.modules["transformers"], "__version__", "4.57.1"),
        pytest.raises(ImportError, match=r"4\.57\.1 is too old"),
    ):
        patch(model)


def test_torch_modules_need_no_transformers():
    code = """import sys, torch
sys.modules["transformers"] = None
from torch_rope.integrations import swap
assert swap(torch.nn.MultiheadAttention(8, 2), "rotary").changed"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", ["EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models_keep_their_greedy_tokens_and_gradients(name):
    model, tokenizer = real_model(name)
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(
        ["Rain falls", "The three longest rivers in Europe are"], padding=True, return_tensors="pt"
    )

    def behaviour():
        tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False)
        return tokens, torch.cat([each.flatten() for each in gradients(model, tokens[1:]).values()])

    stock_tokens, stock_gradients = behaviour()
    patch(model)
    tokens, patched_gradients = behaviour()
    assert torch.equal(tokens, stock_tokens)
    assert (patched_gradients - stock_gradients).norm() < 1e-2 * stock_gradients.norm()
