"""Put rectified attention into a model's layers, once a trial has shown that they do plain attention."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_rope.encodings import Rectified, RotaryEmbedding
from torch_rope.integrations.editing import Unrecognised, globals_used, override, stock_class
from torch_rope.integrations.hf import trial_run
from torch_rope.integrations.masks import read_mask
from torch_rope.integrations.rectified_attention import (
    EAGER,
    REGISTRY,
    DefersCaching,
    OneFunction,
    Unrotated,
    rectified_attention,
)
from torch_rope.integrations.report import Report
from torch_rope.integrations.rotary_model import RotaryModel

_UNDERSTOOD_OPTIONS = {
    *("rectified_call", "scaling", "dropout", "sliding_window", "position_ids", "use_cache", "is_causal"),
    *("cache_position", "output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
}


class AttentionInputs(NamedTuple):
    """What a layer handed to its attention function."""

    q: Tensor
    k: Tensor
    mask: Tensor | None
    options: dict[str, Any]


def rectify(
    rotary: RotaryModel, rope: RotaryEmbedding, window: int, trained: int, length: int, report: Report
) -> None:
    """Past `trained` tokens, distances above `window` count as `window`."""
    try:
        _rectify(rotary, rope, window, trained, length, report)
    except Unrecognised as refusal:
        is_plain = rope.scaling is None and not rope.learnable and not rotary.tables.measured
        fix = (
            "pass method='yarn' or 'dynamic'"
            if is_plain
            else "give swap an encoding with the rule that you want"
        )
        raise ValueError(f"{refusal}; {fix}") from None
    if report.changed and not getattr(rotary.config, "is_causal", True):
        report.notes.append(
            f"its config has is_causal=False, and past {trained:,} tokens it takes causal calls only; for "
            "longer input in both directions, pass method='yarn'"
        )


def _rectify(
    rotary: RotaryModel, rope: RotaryEmbedding, window: int, trained: int, length: int, report: Report
) -> None:
    if rope.reads_length or rope.num_axes > 1:
        raise _refusal("the model", "its frequencies depend on the length, or it has several position axes")
    encoding = Rectified(rope, window, start=trained)
    rotated, unrotated = _observe(rotary, rotate=True), _observe(rotary, rotate=False)
    for name, (attention, rotations) in rotary.attentions.items():
        reach = _sliding_window(rotary.config, attention, rotated[name])
        if torch.equal(rotated[name].q, unrotated[name].q):
            report.left[name] = "it uses no positions"
        elif reach is not None and reach <= trained:
            report.left[name] = f"its window of {reach:,} tokens is within the trained length"
        elif reach is not None and reach < length:
            raise _refusal(
                name, f"its window of {reach:,} tokens lies between the trained and the new length"
            )
        else:
            _check_plain(name, attention, rope, rotated[name], unrotated[name])
            attention.rectified = encoding, rotary.tables  # in a tuple, they stay out of the state dict
            _divert(attention, rotations, rectified_attention, rotate=False)
            report.changed[name] = f"rectified attention from token {trained:,} on"
            continue
        override(attention, bindings=rotations)


def _divert(attention: Any, rotations: dict[str, Any], function: Any, rotate: bool) -> None:
    bindings = {name: each if rotate else Unrotated(each) for name, each in rotations.items()}
    override(attention, DefersCaching, bindings | {REGISTRY: OneFunction(function), EAGER: function})


def _observe(rotary: RotaryModel, rotate: bool) -> dict[str, AttentionInputs]:
    for name, (attention, rotations) in rotary.attentions.items():
        if not {REGISTRY, EAGER} <= globals_used(stock_class(attention)).keys():
            raise _refusal(name, "it does not use transformers' attention functions")
        attention._inputs = []
        _divert(attention, rotations, _record, rotate)
    trial_run(rotary.model)
    inputs = {name: vars(attention).pop("_inputs") for name, (attention, _) in rotary.attentions.items()}
    for name, calls in inputs.items():
        if len(calls) != 1:
            raise _refusal(name, f"in a trial run it attended {len(calls)} times, not once")
    return {name: calls[0] for name, calls in inputs.items()}


def _record(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any) -> Any:
    module._inputs.append(AttentionInputs(q, k, attention_mask, options))
    # The output ignores q and k, so that later layers get the same input with and without the rotation.
    return v.repeat_interleave(q.shape[1] // v.shape[1], 1).transpose(1, 2).contiguous(), None


def _sliding_window(config: Any, attention: Any, inputs: AttentionInputs) -> int | None:
    """The furthest that a layer looks back. Some layers leave that to their mask."""
    types = getattr(config, "layer_types", None)
    layer_type = types[attention.layer_idx] if types else None
    if layer_type == "chunked_attention":
        return int(config.attention_chunk_size)
    from_config = (
        getattr(config, "sliding_window", None) if layer_type in (None, "sliding_attention") else None
    )
    return inputs.options.get("sliding_window") or from_config


def _check_plain(
    name: str, attention: Any, rope: RotaryEmbedding, rotated: AttentionInputs, unrotated: AttentionInputs
) -> None:
    for option, value in rotated.options.items():
        if option not in _UNDERSTOOD_OPTIONS and value is not None and value is not False:
            raise _refusal(name, f"its attention takes {option}")
    call = rotated.options.get("rectified_call")
    if call is None or call.positions is None or call.positions.ndim != 2:
        raise _refusal(name, "position_ids do not reach its attention")
    if not getattr(attention, "is_causal", False) or (call.cache is not None and call.layer is None):
        raise _refusal(name, "it is not a causal layer that caches its own keys")
    if rotated.mask is not None and not read_mask(rotated.mask, rotated.q.shape[2], rotated.k.shape[2])[1]:
        raise _refusal(name, "its mask is more than causal")
    for theirs, plain in ((rotated.q, unrotated.q), (rotated.k, unrotated.k)):
        ours = rope.rotate(plain, call.positions) if plain.shape[-1] == rope.head_dim else plain
        if not (ours - theirs).float().norm() < 0.02 * (plain - theirs).float().norm():
            raise _refusal(name, "its queries and keys are not simply rotated, from their first channel on")


def _refusal(name: str, reason: str) -> Unrecognised:
    return Unrecognised(f"{name} cannot take rectified attention: {reason}")
