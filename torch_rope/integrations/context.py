"""`extend_context`: run a rotary transformers model past its trained length, without training."""

from typing import Any

from torch import nn

from torch_rope import scaling
from torch_rope._core.checks import check_int
from torch_rope.config.record import METHODS, settings_of
from torch_rope.encodings import RotaryEmbedding
from torch_rope.integrations import history, stored
from torch_rope.integrations.changing import changing
from torch_rope.integrations.hf import trial_run
from torch_rope.integrations.hf_compat import rope_parameters, set_rope_parameters
from torch_rope.integrations.patching import LENGTH_NOTE, probing_mode
from torch_rope.integrations.rectify import rectify
from torch_rope.integrations.report import Report
from torch_rope.integrations.rotary_model import RotaryModel


def extend_context(
    model: nn.Module, length: int, *, method: str | None = None, trained_length: int | None = None
) -> Report:
    """Make a rotary transformers model work on longer input, in place and without training.

    The model stays fluent, which does not mean that it recalls far facts. A second call replaces the first,
    but a scaling that the model was loaded with is part of the model, and stays.

    Args:
        model: A transformers model whose layers share one rotary setting, or a module that holds one.
        length: How many tokens it should take. A length within the trained one takes the extension off.
        method: The default, "rectified", measured best and changes nothing within the trained length.
            "yarn", "dynamic", "ntk" and "linear" scale the frequencies, in transformers' own config keys.
        trained_length: The length that the model was trained on, if `max_position_embeddings` claims more.

    Returns:
        A report of what changed, and of the layers that were left as they are.

    Examples:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> sizes = dict(vocab_size=9, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
        >>> model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4))
        >>> extend_context(model, 8192).changed
        {'model.layers.0.self_attn': 'rectified attention from token 2,048 on'}
    """
    check_int("length", length)
    if trained_length is not None:
        check_int("trained_length", trained_length, minimum=4)
    method = METHODS[0] if method is None else method
    if method not in METHODS:
        raise ValueError(f"method={method!r} must be one of {', '.join(map(repr, METHODS))}")
    settings = {
        "method": method,
        "length": int(length),
        "trained_length": trained_length and int(trained_length),
    }
    report = Report(f"{type(model).__name__} takes {length:,} tokens.")
    with changing(model, {"call": "extend_context", **settings}, report) as pretrained:
        earlier = stored.read(pretrained.config).get("context")
        if earlier is None or history.last_call(pretrained) == "extend_context":
            extend(pretrained, settings, report)
        elif earlier["method"] == "rectified":
            extend(pretrained, _after_saved_rectification(settings, earlier), report)
        else:  # the model may have been trained with the scaling that it was saved with
            extend(pretrained, settings, report, keep_context=True)
        if report.changed:
            trial_run(pretrained)
    return report


def remove_extension(model: Any, report: Report) -> None:
    with probing_mode():
        rotary = RotaryModel(model)
        _without_extension(rotary)
    report.notes.append(rotary.removal_note())
    rotary.save_record()


def extend(model: Any, settings: dict[str, Any], report: Report, keep_context: bool = False) -> None:
    """`settings` become the record. Those that are missing, as they are not in a saved one, are chosen."""
    with probing_mode():
        rotary = RotaryModel(model, keep_context)
        rope = _without_extension(rotary)
        claimed = getattr(rotary.config, "max_position_embeddings", None)
        if claimed is None:
            raise ValueError("the model's config has no max_position_embeddings; choose a rule with swap")
        method, length = settings["method"], settings["length"]
        trained = settings["trained_length"] or _working_length(rope, claimed)
        settings = settings | {
            "trained_length": trained,
            "max_position_embeddings": claimed,
            "theta": rope.theta,
        }
        if length > trained and method != "rectified":
            _scale(rotary, rope, method, length, trained, report)
    if length > trained and method == "rectified":
        # On pythia-70m, half the trained length beat a quarter, three quarters and merely slowed distances.
        rectify(rotary, rope, settings.setdefault("window", trained // 2), trained, length, report)
    if rotary.removed_context:
        report.notes.append(rotary.removal_note() + (", and this one replaces it" if report.changed else ""))
    if keep_context:
        report.notes.append("the scaling that it was saved with stays")
    if not report.changed:
        report.notes.append(f"it needs no extension: no distance exceeds the trained {trained:,} tokens")
    else:
        rotary.record["context"] = settings
        if method != "dynamic":  # which reads the trained length from this key
            _set_max_length(rotary.config, rope, length)
    rotary.save_record()


def _after_saved_rectification(settings: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """What a model learned past its first trained length, it learned with rectified attention."""
    first = saved["trained_length"]
    trained = settings["trained_length"] or first
    if trained > first and settings["method"] != "rectified":
        raise ValueError(
            f"trained_length={trained} lies past token {first:,}, from which this model was saved with "
            f"rectified attention, and method={settings['method']!r} would remove that; use method='rectified'"
        )
    return settings | {"trained_length": min(trained, first)}


def _without_extension(rotary: RotaryModel) -> RotaryEmbedding:
    """Take an earlier call's rule off the model."""
    rope, earlier = rotary.encoding(), rotary.removed_context
    if earlier and earlier["method"] != "rectified":
        rope = _changed(rope, theta=earlier["theta"], scaling=None)
    elif "encoding" not in rotary.record:
        return rope
    rotary.set_encoding(rope)
    return rope


def _working_length(rope: RotaryEmbedding, claimed: int) -> int:
    """YaRN is often switched on without raising max_position_embeddings."""
    rule = rope.scaling
    return (
        max(claimed, int(rule.factor * rule.original_length)) if isinstance(rule, scaling.YaRN) else claimed
    )


def _scale(
    rotary: RotaryModel, rope: RotaryEmbedding, method: str, length: int, trained: int, report: Report
) -> None:
    if rope.scaling is not None or rotary.tables.measured or rope.learnable:
        instead = "" if rope.reads_length or rope.num_axes > 1 else "use method='rectified', or "
        raise ValueError(
            f"method={method!r} scales plain frequencies, and this model has {rope}; "
            f"{instead}choose the whole rule with swap"
        )
    factor = length / trained
    rule = {
        "linear": scaling.Linear(factor),
        "ntk": scaling.NTK(factor),
        "dynamic": scaling.DynamicNTK(factor, trained),
        "yarn": scaling.YaRN(factor, trained),
    }[method]
    rotary.set_encoding(_changed(rope, scaling=rule))
    report.changed["rotary settings"] = f"scaled by {rule}"
    report.notes.append(
        LENGTH_NOTE if method == "dynamic" else "this also changes the output for short input"
    )
    report.needs_fine_tuning = method == "linear"


def _set_max_length(config: Any, rope: RotaryEmbedding, length: int) -> None:
    parameters = rope_parameters(config)
    if isinstance(rope.scaling, scaling.YaRN) and parameters["rope_type"] == "yarn":
        # Left unsaid, the factor or the original length would be derived from the new length.
        set_rope_parameters(config, parameters | {"factor": parameters.get("factor") or rope.scaling.factor})
    config.max_position_embeddings = length


def _changed(rope: RotaryEmbedding, **changes: Any) -> RotaryEmbedding:
    return RotaryEmbedding(**settings_of(rope) | changes)
