"""What `extend_context` must do to any rotary model, checked with none of the library's probing or attention."""

import copy
import inspect
import sys
import tempfile
from contextlib import ExitStack
from unittest import mock

import oracle
import torch
from families import TOLERANCE, VOCABULARY, small_model
from tiny_models import fingerprint

from torch_rope import Zoned, extend_context, from_config, load_pretrained

TRAINED, LENGTH, WINDOW = 16, 64, 24
TOKENS = torch.randint(3, VOCABULARY, (2, 40), generator=torch.Generator().manual_seed(3))
# So that a model of four layers has some that see the whole input.
_MIXED = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_REUSE_LAYERS = ("hrm_text", "zamba2")  # so a module does not know which layers it serves
SETTINGS = {
    "gemma3_text": _MIXED,
    "gemma3n_text": _MIXED | {"num_kv_shared_layers": 2},
    "gemma4_text": _MIXED | {"num_kv_shared_layers": 2},
}


def short_model(model_type, window=WINDOW, **settings):
    """Any window lies between the trained length and the input's. No norm's weights are all alike."""
    torch.manual_seed(0)
    settings = SETTINGS.get(model_type, {}) | settings
    config = small_model(model_type, **copy.deepcopy(settings)).config
    windows = {key: window for key in ("sliding_window", "attention_chunk_size") if vars(config).get(key)}
    model = small_model(model_type, **copy.deepcopy(windows | settings))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 and ("norm" in name or "sink" in name):
                parameter.add_(0.3 * torch.randn_like(parameter))
    return model


@torch.no_grad()
def dense_output(stock, tokens=TOKENS, **inputs):
    """A stock model, whose attention is the rule in float64. Each layer's rotation is read from the config."""
    model = copy.deepcopy(stock)
    model.set_attn_implementation("eager")
    positions = inputs.get("position_ids", torch.arange(tokens.shape[1])[None])

    def attention(module, q, k, v, attention_mask=None, scaling=None, **options):
        visible = torch.ones(1, 1, 1, 1, dtype=torch.bool) if attention_mask is None else attention_mask == 0
        visible = visible[..., : k.shape[2]]  # transformers 4 may add a column
        rope = ropes[getattr(module, "layer_idx", 0) % depth]
        partial.extend([] if rope is None else [rope.rotary_dim < q.shape[-1]])
        slots = torch.arange(tokens.shape[1])
        reach = (visible * (slots[:, None] - slots).abs()).max()
        if rope is None or reach < TRAINED:  # then no query counts as past the trained length
            rotate, trained = (lambda x, positions: x), 10**6
        else:
            rotate, trained = _rotation(module, rope, q.shape[-1]), TRAINED
            q, k = (_rotation(module, rope, q.shape[-1], -1)(x, -positions) for x in (q, k))
        scale = q.shape[-1] ** -0.5 if scaling is None else scaling
        extras = options.get("softcap"), options.get("s_aux")
        out = oracle.zoned_attention(
            q, k, v, positions, visible, rotate, trained, scale, *extras, partial=any(partial[:1])
        )
        return out.transpose(1, 2).float().contiguous(), None

    def written_out(module, q, k, v, mask, head_mask=None):
        return attention(module, q, k, v, mask)[0].transpose(1, 2), None

    depth = model.config.get_text_config().num_hidden_layers
    ropes = [from_config(model.config, layer=layer) for layer in range(depth)]
    partial = []  # for each layer that rotates; the first decides the window
    with ExitStack() as stack:
        for each in {type(module) for module in model.modules()}:
            if hasattr(file := sys.modules[each.__module__], "eager_attention_forward"):
                stack.enter_context(mock.patch.object(file, "eager_attention_forward", attention))
            elif hasattr(each, "_attn"):
                stack.enter_context(mock.patch.object(each, "_attn", written_out))
        return model(tokens, use_cache=False, **inputs)[0]


def _rotation(module, rope, head_dim, power=1):
    """Latent attention turns the last channels, and most kinds of it hand neighbouring pairs on as split halves."""
    regroups = "apply_rotary_pos_emb_interleave" in inspect.getsource(type(module))
    options = {
        "interleaved": rope.interleaved and not regroups,
        "start": rope.rotary_start + head_dim - rope.head_dim,
        "factor": rope.attention_factor**power,
    }
    return lambda x, positions: oracle.rotate(x, positions, rope.frequencies(), **options)


@torch.no_grad()
def generated(model, tokens, padding=0, **options):
    """The logits of six greedy steps. The first row starts with `padding`."""
    mask = torch.ones_like(tokens)
    mask[0, :padding] = 0
    options |= {"do_sample": False, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(tokens * mask, attention_mask=mask, min_new_tokens=6, max_new_tokens=6, **options)
    return torch.stack(result.logits, 1)


def _differ(actual, expected):
    return not (actual - expected).abs().max() <= TOLERANCE * expected.abs().max()


@torch.no_grad()
def faults(stock):
    """What the default method gets wrong on a copy of this model. Or its refusal, if that left it as it was."""
    model = copy.deepcopy(stock)
    before = fingerprint(model)
    try:
        report = extend_context(model, LENGTH, trained_length=TRAINED)
    except ValueError as refusal:
        return refusal if fingerprint(model) == before else ["refused, and not left as it was"]
    ours, theirs = (each(TOKENS, use_cache=False)[0] for each in (model, stock))
    short = TOKENS[:, :TRAINED]
    found = {
        "no layer was changed": not report.changed or not _differ(ours, theirs),
        "changed within the trained length": _differ(model(short)[0], stock(short)[0])
        or _differ(ours[:, :TRAINED], theirs[:, :TRAINED]),
        "not the dense rule": _differ(ours, dense_output(stock)),
    }
    changed = {getattr(model.get_submodule(name), "layer_idx", 0) for name in report.changed}
    depth = model.config.get_text_config().num_hidden_layers
    read = {layer for layer in range(depth) if isinstance(from_config(model.config, layer=layer), Zoned)}
    if stock.config.model_type not in _REUSE_LAYERS:
        found[f"the config tells of layers {read}, and {changed} were changed"] = read != changed
    # The first prompt crosses the trained length while decoding, and the second one crosses the window.
    for prompt, padding in ((TOKENS[:1, :13], 0), (TOKENS[:, :21], 7)):
        if _differ(generated(model, prompt, padding), generated(model, prompt, padding, use_cache=False)):
            # It is no fault if the stock model's cache differs too, or if its padding leaks, as into a convolution.
            theirs, alone = generated(stock, prompt, padding), generated(stock, prompt[:1, padding:])
            is_ours = not _differ(theirs, generated(stock, prompt, padding, use_cache=False))
            is_ours = is_ours and not _differ(theirs[:1], alone)
            found[f"a cache changes the logits, with {padding} tokens of padding"] = is_ours
    if _differ(_reloaded(model, load_pretrained), ours):
        found["changed by saving"] = not _differ(
            _reloaded(stock, type(stock).from_pretrained), stock(TOKENS)[0]
        )
    return [fault for fault, holds in found.items() if holds]


def _reloaded(model, load):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return load(folder)(TOKENS, use_cache=False)[0]
