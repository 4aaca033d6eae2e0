"""Stores objects and their outputs with a released version, for `test_released.py` to open with later ones.

Run it once for each stored form, with that release first on the path:

    PYTHONPATH=/checkout/of/the/release python tests/released/make_fixtures.py tests/released/0.2.0
"""

import copy
import re
import sys
from pathlib import Path

import torch
from torch import nn

import torch_rope as tr
from torch_rope import scaling

ENCODINGS = {
    "sinusoidal": lambda: tr.SinusoidalEmbedding(16),
    "learned": lambda: tr.LearnedEmbedding(16, 16, index_offset=2),
    "rotary": lambda: tr.RotaryEmbedding(8, 500.0, rotary_dim=4, rotary_start=2, interleaved=True),
    "yarn": lambda: tr.RotaryEmbedding(8, scaling=scaling.YaRN(4, 8, mscale=1.0, mscale_all_dim=0.5)),
    "dynamic": lambda: tr.RotaryEmbedding(8, scaling=scaling.DynamicNTK(2, 4)),
    "longrope": lambda: tr.RotaryEmbedding(8, scaling=scaling.LongRoPE([1, 1, 2, 2], [2, 3, 4, 5], 4)),
    "learnable": lambda: tr.RotaryEmbedding(8, learnable=True),
    "mrope": lambda: tr.RotaryEmbedding(8, axes=(0, 0, 1, 2), scaling=scaling.YaRN(4, 8)),
    "alibi": lambda: tr.ALiBi(2),
    "t5": lambda: tr.T5Bias(2, num_buckets=8, max_distance=12),
    "shaw": lambda: tr.ShawRelative(8, 3),
    "xpos": lambda: tr.XPos(8, scale_base=16),
    "rectified": lambda: tr.Rectified(tr.RotaryEmbedding(8), 3, group=2, start=4),
}


def modules():
    """By name: a module and the arguments of one call."""
    x, q = torch.randn(2, 6, 16), torch.randn(2, 2, 6, 8)
    grid = tr.positions.grid_positions((2, 3))
    blocks = {
        name: (tr.Attention(16, 2, encoding=build(), num_kv_heads=1, causal=True, qk_norm=True), (x,))
        for name, build in ENCODINGS.items()
    }
    rope = tr.RotaryEmbedding(8)
    sizes = {"kv_rank": 8, "q_rank": 8, "content_dim": 4, "rope_dim": 8, "value_dim": 4}
    layer = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0, batch_first=True)
    swapped = {
        f"torch.nn {kind}": nn.TransformerEncoder(copy.deepcopy(layer), 1)
        for kind in ("rotary", "sinusoidal")
    }
    for name, encoder in swapped.items():
        tr.swap(encoder, name.split()[1])
    return blocks | {
        "window": (tr.Attention(16, 2, encoding=rope, causal=True, sliding_window=3), (x,)),
        "latent": (tr.LatentAttention(16, 2, encoding=rope, causal=True, **sizes), (x,)),
        "linear": (tr.LinearAttention(16, 2, encoding=rope, causal=True), (x,)),
        "transformer": (tr.Transformer(10, 16, 2, 2, encoding=rope), (torch.randint(10, (2, 6)),)),
        "axial": (tr.RotaryEmbedding.axial(8), (q, q + 1, grid)),
        "axial linear": (tr.RotaryEmbedding.axial(8, scaling=scaling.Linear(2)), (q, q + 1, grid)),
        "mixed": (tr.RotaryEmbedding.mixed(8, 2), (q, q + 1, grid)),
        "grid table": (tr.LearnedGridEmbedding((2, 3), 16), (x,)),
        "grid waves": (tr.SinusoidalEmbedding(16, num_axes=2), (x, grid)),
        **{name: (encoder, (x,)) for name, encoder in swapped.items()},
    }


def store_modules(file):
    stored = {}
    for name, (module, inputs) in modules().items():
        entry = stored[name] = {"module": module.eval(), "state": module.state_dict(), "inputs": inputs}
        entry["output"] = module(*inputs)
        if getattr(module, "causal", False):
            mask, cache = torch.tensor([[0, 1, 1, 1, 1], [1] * 5]), tr.KVCache()
            module(inputs[0][:, :5], attention_mask=mask, cache=cache)
            entry["cache"] = copy.deepcopy(cache)
            entry["step"] = module(inputs[0][:, 5:], cache=cache)
    torch.save(stored, file)


def store_models(folder):
    import transformers as hf

    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 16, "max_position_embeddings": 8, "bos_token_id": 1, "eos_token_id": 2}
    builders = {
        "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**text)),
        "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**text, n_inner=8)),
        "bert": lambda: hf.BertModel(hf.BertConfig(**text)),
        "roberta": lambda: hf.RobertaModel(hf.RobertaConfig(**text)),
        "vit": lambda: hf.ViTModel(hf.ViTConfig(**sizes, image_size=4, patch_size=2)),
    }
    changes = {
        "llama-patched": tr.patch,
        "llama-interleaved": lambda model: tr.swap(model, tr.RotaryEmbedding(8, 500.0, interleaved=True)),
        "llama-rectified": lambda model: tr.extend_context(model, 32),
        "llama-yarn": lambda model: tr.extend_context(model, 32, method="yarn"),
        "llama-ntk": lambda model: tr.extend_context(model, 32, method="ntk"),
        "gpt2-rotary": lambda model: tr.swap(model, "rotary"),
        "gpt2-sinusoidal": lambda model: tr.swap(model, "sinusoidal"),
        "gpt2-learned": lambda model: tr.swap(model, "learned", length=16),
        "bert-rotary": lambda model: tr.swap(model, "rotary"),
        "roberta-sinusoidal": lambda model: tr.swap(model, "sinusoidal"),
        "vit-rotary": lambda model: tr.swap(model, "rotary"),
        "vit-sinusoidal": lambda model: tr.swap(model, "sinusoidal"),
    }
    outputs = {}
    for name, change in changes.items():
        model = builders[name.split("-")[0]]().eval()
        for key, parameter in model.named_parameters():
            parameter.normal_(mean=float("norm" in key.lower() and "weight" in key), std=0.3)
        change(model)
        inputs = torch.randn(2, 3, 4, 6) if "vit" in name else torch.randint(3, 16, (2, 14))
        model.save_pretrained(folder / name)
        torch.save(model, folder / name / "pickled.pt")
        outputs[name] = inputs, model(inputs)[0]
    torch.save(outputs, folder / "outputs.pt")


def store_examples(folder):
    release = Path(tr.__file__).parents[1]
    for page in [release / "README.md", *(release / "docs").glob("*.md")]:
        if examples := re.findall(
            r"^```python\n.*?^```\n", page.read_text("utf-8"), re.DOTALL | re.MULTILINE
        ):
            (folder / page.name).write_text("\n".join(examples), "utf-8")


if __name__ == "__main__":
    target = Path(sys.argv[1])
    for part in ("models", "examples"):
        (target / part).mkdir(parents=True)
    torch.manual_seed(0)
    with torch.no_grad():
        store_modules(target / "modules.pt")
        store_models(target / "models")
    store_examples(target / "examples")
