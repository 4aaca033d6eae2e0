"""A decode step of a changed transformers model waits for the GPU no more than the stock model's does."""

import copy

import pytest
import torch
from pretend import Watch
from torch.testing import assert_close

import torch_rope as tr
from torch_rope.positions import positions_from_mask

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("gpu")

IS_V4 = transformers.__version__.startswith("4.")
TRAINED, LAYERS, STEPS = 8, 2, 3
CHANGES = {
    "patched": tr.patch,
    "interleaved": lambda model: tr.swap(model, tr.RotaryEmbedding(8, interleaved=True)),
    "yarn": lambda model: tr.extend_context(model, 32, method="yarn"),
    "dynamic": lambda model: tr.extend_context(model, 32, method="dynamic"),
    "zoned": lambda model: tr.extend_context(model, 32),
    "rectified": lambda model: tr.extend_context(model, 32, method="rectified"),
}


@pytest.fixture(autouse=True)
def masks_without_vmap(monkeypatch):
    """Version 4 builds its masks under vmap, which the pretended GPU cannot follow."""

    def broadcast(rule):
        return lambda *axes: rule(*torch.meshgrid(*axes, indexing="ij"))

    if IS_V4:
        monkeypatch.setattr("transformers.masking_utils._vmap_for_bhqkv", broadcast)


def llama(attention="sdpa"):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"vocab_size": 32, "num_hidden_layers": LAYERS, "max_position_embeddings": TRAINED}
    config = transformers.LlamaConfig(**sizes, initializer_range=0.3, attn_implementation=attention)
    return transformers.LlamaForCausalLM(config).eval()


@torch.no_grad()
def decode(model, prompt, *, padding=3, static=False):
    """The logits of a few steps after a prompt, and the waits of the last step."""
    total = prompt + STEPS
    tokens = torch.randint(32, (2, total), generator=torch.Generator().manual_seed(0)).to(model.device)
    mask = (torch.arange(total) >= torch.tensor([[padding], [0]])).long().to(model.device)
    positions, logits = positions_from_mask(mask), []
    cache = transformers.StaticCache(model.config, max_cache_len=13) if static else None
    for start, stop in [(0, prompt), *((at, at + 1) for at in range(prompt, total))]:
        inputs = {"attention_mask": mask[:, :stop], "position_ids": positions[:, start:stop]}
        if IS_V4:  # as its generate does
            inputs["cache_position"] = torch.arange(start, stop, device=model.device)
        with Watch() as watch:
            out = model(tokens[:, start:stop], past_key_values=cache, use_cache=True, **inputs)
        cache = out.past_key_values
        logits.append(out.logits[:, -1].cpu())
    return torch.stack(logits), watch.waits


def extra_waits(stock, change, prompt, **options):
    """How many waits the change adds to a step. The logits must be those of the CPU."""
    model = copy.deepcopy(stock)
    change(model)
    logits, waits = decode(copy.deepcopy(model).cuda(), prompt, **options)
    assert_close(logits, decode(model, prompt, **options)[0], atol=1e-4, rtol=1e-3)
    return len(waits) - len(decode(stock.cuda(), prompt, **options)[1])


@pytest.mark.parametrize("name", CHANGES)
def test_a_padded_step_adds_no_wait(name):
    assert extra_waits(llama(), CHANGES[name], 10) == 0


@pytest.mark.parametrize("prompt", [4, 7, 10])  # within the trained length, across it, and to a full cache
@pytest.mark.parametrize(("padding", "static"), [(0, False), (3, False), (3, True)])
def test_a_zoned_step_adds_no_wait(prompt, padding, static):
    assert extra_waits(llama(), CHANGES["zoned"], prompt, padding=padding, static=static) == 0


@pytest.mark.parametrize("prompt", [4, 10])
def test_a_zoned_step_with_a_float_mask_waits_once_a_layer(prompt):
    assert extra_waits(llama("eager"), CHANGES["zoned"], prompt) == LAYERS


@pytest.mark.parametrize("kind", ["rotary", "sinusoidal"])
def test_a_swapped_gpt2_adds_no_wait(kind):
    config = transformers.GPT2Config(vocab_size=32, n_embd=32, n_head=4, n_layer=LAYERS, n_positions=16)
    assert extra_waits(transformers.GPT2LMHeadModel(config).eval(), lambda m: tr.swap(m, kind), 10) == 0


@torch.no_grad()
def test_an_edited_buffer_is_still_refused():
    tr.patch(model := llama())
    model.cuda().half().float()
    tokens = torch.ones(1, 2, dtype=torch.long).cuda()
    model(tokens[:, :1])
    model.model.rotary_emb.inv_freq.data.mul_(1.0001)
    with pytest.raises(ValueError, match="changed after patch"):
        model(tokens)
    if not torch.cuda.is_available():  # a real device cannot be used after an assertion has failed
        with pytest.raises(RuntimeError, match="changed after patch"):
            model(tokens[:, :1])
