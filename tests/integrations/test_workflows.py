"""Changed models in the tools that people use them with."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny_models import (
    PIXELS,
    TOKENS,
    assert_close,
    causal_lm,
    encoder,
    gpt2,
    gradients,
    output,
    transformers,
    vit,
)

from torch_rope import RotaryEmbedding
from torch_rope.integrations import extend_context, load_pretrained, patch, swap

CHANGES = {
    "patched": (causal_lm, patch),
    "interleaved": (causal_lm, lambda model: swap(model, RotaryEmbedding(16, interleaved=True))),
    "zoned": (lambda: causal_lm(max_position_embeddings=8), lambda model: extend_context(model, 64)),
    "gpt2": (gpt2, lambda model: swap(model, "rotary")),
    "bert": (
        lambda: encoder(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0),
        lambda m: swap(m, "rotary"),
    ),
    "vit": (vit, lambda model: swap(model, "rotary")),
}
TEXT = [name for name in CHANGES if name != "vit"]


def changed(name):
    build, change = CHANGES[name]
    model = build()
    change(model)
    return model


@pytest.mark.parametrize("name", CHANGES)
def test_copies_and_pickles(name):
    model = changed(name)
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert list(map(type, duplicate.modules())) == list(map(type, model.modules()))
        assert torch.equal(output(duplicate), output(model))


@pytest.mark.parametrize("name", CHANGES)
def test_compiles_to_one_graph(name):
    model = changed(name)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_close(output(compiled), output(model))
    if name in ("patched", "gpt2"):  # a second length makes the shapes symbolic
        assert_close(output(compiled, TOKENS[:, :12]), output(model, TOKENS[:, :12]))


def test_a_compiled_stock_layer_is_not_mistaken_for_a_changed_one():
    stock, model = causal_lm(), changed("interleaved")
    for each in (stock, model):
        expected = output(each)
        for layer in each.model.layers:
            layer.self_attn.compile(backend="aot_eager")
        assert_close(output(each), expected)


@pytest.mark.parametrize("name", ["patched", "gpt2"])
def test_export(name):
    model = changed(name)
    # On torch 2.6, transformers 4 cannot export the mask that it builds itself.
    options = {"use_cache": False, "attention_mask": torch.ones(2, 1, 20, 20, dtype=torch.bool).tril()}
    exported = torch.export.export(model, (TOKENS,), options)
    assert_close(exported.module()(TOKENS, **options).logits, output(model))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", TEXT)
def test_checkpointing_with_two_forward_passes_before_backward(name, reentrant):
    def two_passes(model):
        options = {"labels": TOKENS, "attention_mask": TOKENS > 0}
        sum(
            model(TOKENS, position_ids=torch.arange(20)[None] * step, **options).loss for step in (1, 3)
        ).backward()
        return [each.grad for each in model.parameters()]

    model = changed(name).train()
    expected = two_passes(copy.deepcopy(model))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(two_passes(model), expected, 1e-5)


def test_patched_gradients_equal_stock():
    assert_close(gradients(changed("patched")), gradients(causal_lm()), 1e-5)


def test_threads_do_not_share_positions():
    model = changed("gpt2")

    def run(step):
        return output(model, position_ids=torch.arange(20)[None] * step, attention_mask=TOKENS > 0)

    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(run, range(1, 17))), list(map(run, range(1, 17))), 1e-5)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("adapter_first", [False, True])
@pytest.mark.parametrize("name", TEXT)
def test_lora_trains_merges_and_reloads(name, adapter_first, tmp_path):
    peft = pytest.importorskip("peft")
    build, change = CHANGES[name]
    model = peft.get_peft_model(build() if adapter_first else changed(name), peft.LoraConfig(r=2))
    if adapter_first:
        change(model)
    assert_close(before := output(model), output(changed(name)), 1e-5)
    gradients(model)
    torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.1).step()
    trained = output(model)
    assert (trained - before).abs().max() > 1e-3
    model.merge_and_unload().save_pretrained(tmp_path)
    assert_close(output(load_pretrained(tmp_path)), trained)


@pytest.mark.parametrize("name", ["patched", "zoned", "gpt2", "vit"])
def test_trainer_trains_saves_and_resumes(name, tmp_path):
    pytest.importorskip("accelerate")
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    if name == "vit":
        data = [{"pixel_values": image, "labels": label} for label, image in enumerate(PIXELS)]
    settings = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-2, "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(tmp_path, report_to=[], **settings)
    model, resumed = changed(name), changed(name)
    before = output(model)
    transformers.Trainer(model, arguments, train_dataset=data).train()
    trained = output(model.eval())
    assert (trained - before).abs().max() > 1e-2
    assert torch.equal(output(load_pretrained(tmp_path / "checkpoint-4")), trained)
    if name != "vit":  # Trainer does not undo the renaming of a saved ViT's keys, swapped or not
        transformers.Trainer(resumed, arguments, train_dataset=data).train(str(tmp_path / "checkpoint-2"))
        assert_close(output(resumed.eval()), trained, 1e-3)
