"""`patch` and `unpatch`: the same function as a transformers model, in a more exact or a faster way."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from torch_rope.integrations import stored
from torch_rope.integrations.editing import (
    Unrecognised,
    all_or_nothing,
    check_unmodified,
    globals_used,
    is_changed,
    override,
    restore,
    stock_class,
)
from torch_rope.integrations.frequency_buffers import watch_buffers
from torch_rope.integrations.hf import pretrained_models
from torch_rope.integrations.patch_biases import install_attention, remove_attention
from torch_rope.integrations.probing import build_stock, identify
from torch_rope.integrations.report import Report
from torch_rope.integrations.rotary_functions import FusedRotation, recognise
from torch_rope.integrations.rotary_tables import EVERY_LAYER, ExactTables, UsesExactTables

_ROTARY_CLASS = re.compile("Rotary|Rope|RoPE")
_ROTARY_FUNCTION = re.compile("apply.*(rotary|rope)")
_NO_MODULE = (
    "it has no module that makes rotary tables, and it is not built like T5, BLOOM or MPT. To replace a "
    "learned table, use swap"
)
LENGTH_NOTE = (
    "as in transformers, the longest row sets the frequencies of the whole batch, and cached keys keep the "
    "frequencies that they were rotated with; unlike there, no call affects a later one"
)


def patch(model: nn.Module) -> Report:
    """Make a transformers model compute the same function in a more exact or a faster way, in place.

    A model that uses RoPE gets exact tables and fused kernels, and a cast cannot round its frequencies. T5,
    BLOOM and MPT get attention whose memory is linear in the length. Each replacement is compared with the
    original before it is made. If nothing can be replaced, this raises a `ValueError`, and the model stays as
    it was.

    Args:
        model: A transformers model, or a module that holds some, such as a PEFT model.

    Returns:
        A report of what was replaced, and of what was left and why.

    Examples:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> sizes = dict(vocab_size=9, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
        >>> model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4))
        >>> patch(model).changed["model.rotary_emb"]
        'exact tables, 16 channels, theta 10,000'
    """
    name = type(model).__name__
    if not pretrained_models(model):
        raise ValueError(
            f"model is a {name} that holds no transformers model; for torch.nn attention, use swap"
        )
    if _has_own_encoding(model):
        return Report(f"{name} already runs on an encoding of torch_rope; nothing changed.")
    report = Report(f"{name} is patched.")
    with all_or_nothing(model), probing_mode():
        install_tables(model, report)
        install_attention(model, report)
        if not report.changed and not any(isinstance(module, UsesExactTables) for module in model.modules()):
            reasons = "; ".join(f"{where or 'the model'}: {why}" for where, why in report.left.items())
            raise ValueError(f"{name} cannot be patched: {reasons or _NO_MODULE}")
        install_kernels(model, report)
    return report


def unpatch(model: nn.Module) -> Report:
    """Undo `patch`, in place.

    Settings that `swap` or `extend_context` wrote in transformers' own config keys stay. A model with an
    encoding that stock code cannot compute is a `ValueError`.

    Args:
        model: The model that was patched.

    Returns:
        A report of the modules that were restored.

    Examples:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> sizes = dict(vocab_size=9, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
        >>> model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4))
        >>> report = patch(model)
        >>> unpatch(model).changed["model.rotary_emb"]
        'restored'
    """
    report = Report(f"{type(model).__name__} runs on stock code.")
    if _has_own_encoding(model):
        raise ValueError(
            f"{type(model).__name__} has an encoding that stock code cannot compute, from swap or "
            "extend_context, and unpatch undoes only patch; swap it back, or load the original again"
        )
    report.changed = dict.fromkeys(restore_stock(model), "restored")
    return report


def restore_stock(model: nn.Module) -> list[str]:
    """Returns the names of the modules that were patched."""
    restored = remove_attention(model)
    for name, module in list(model.named_modules()):
        if isinstance(module, UsesExactTables):
            del module.exact_tables
            vars(module).pop("_stock_values", None)
        elif not (is_changed(module) and _rotary_functions(module)):
            continue
        restore(module)
        restored.append(name)
    return restored


@contextmanager
def probing_mode() -> Iterator[None]:
    """Probes are small float32 tensors on the CPU, whatever the caller's defaults."""
    with torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
        yield


def rotary_modules(model: nn.Module) -> dict[str, tuple[nn.Module, Any]]:
    """By name, the stock rotary modules, each with the config that it was built from."""
    found = {}
    configs: dict[str, Any] = {}
    for name, module in model.named_modules():
        configs[name] = config = vars(module).get("config", configs.get(name.rpartition(".")[0]))
        is_ours = type(module).__module__.startswith("torch_rope.")
        if _ROTARY_CLASS.search(type(module).__name__) and not is_ours and not _rotary_functions(module):
            found[name] = module, config
    return found


def install_tables(model: nn.Module, report: Report) -> None:
    for name, (module, config) in rotary_modules(model).items():
        try:
            if isinstance(module, UsesExactTables):
                module.check_unedited()
            else:
                check_unmodified(module)
                tables = identify(module, config)
                if watch_buffers(module, build_stock(stock_class(module), config)):
                    report.notes.append(
                        f"the buffers of {name} were rounded or unset; the tables follow its config"
                    )
                set_tables(module, tables)
        except Unrecognised as reason:
            report.left[name] = str(reason)
            continue
        installed = tables_of(module)
        report.changed[name] = "exact tables, " + "; ".join(_describe(*item) for item in installed.items())
        if any(each.encoding.reads_length for each in installed.values()) and LENGTH_NOTE not in report.notes:
            report.notes.append(LENGTH_NOTE)


def set_tables(module: nn.Module, tables: dict[str, ExactTables]) -> None:
    module.exact_tables = nn.ModuleDict(tables).train(module.training)
    override(module, UsesExactTables)


def tables_of(module: nn.Module) -> dict[str, ExactTables]:
    return dict(module.exact_tables.items())  # type: ignore[operator, union-attr]


def install_kernels(model: nn.Module, report: Report) -> None:
    exact = [module for module in model.modules() if isinstance(module, UsesExactTables)]
    layouts = {each.form.layout for module in exact for each in tables_of(module).values()}
    for name, module in model.named_modules():
        try:
            rotations = rotations_of(module)
            if not rotations:
                continue
            if not any(rotation.layout in layouts for rotation in rotations.values()):
                raise Unrecognised("its tables come from a module that was left")
            override(module, bindings=rotations)
        except Unrecognised as reason:
            report.left[name] = str(reason)
            continue
        report.changed[name] = "fused kernel for " + ", ".join(
            f"{key} ({each})" for key, each in rotations.items()
        )


def rotations_of(module: nn.Module) -> dict[str, FusedRotation]:
    """By global name, the replacements for the rotary functions that a module calls."""
    rotations = {}
    for name, function in _rotary_functions(module).items():
        check_unmodified(module)
        try:
            rotations[name] = _recognise_once(function)
        except Unrecognised as reason:
            raise Unrecognised(f"it calls {name}, and {reason}") from None
    return rotations


_recognise_once = functools.cache(recognise)


def _rotary_functions(module: nn.Module) -> dict[str, Any]:
    used = globals_used(stock_class(module))
    return {
        name: used[name] for name in sorted(used) if _ROTARY_FUNCTION.search(name) and callable(used[name])
    }


def _has_own_encoding(model: nn.Module) -> bool:
    return any(stored.needs_our_loader(stored.read(each.config)) for each in pretrained_models(model))


def _describe(layer_type: str, tables: ExactTables) -> str:
    encoding = tables.encoding
    parts = [f"{encoding.rotary_dim} channels"]
    parts += ["frequencies as measured in float32" if tables.measured else f"theta {encoding.theta:,.10g}"]
    parts += [type(encoding.scaling).__name__] if encoding.scaling else []
    parts += [f"{encoding.num_axes} position axes"] if encoding.num_axes > 1 else []
    return ("" if layer_type == EVERY_LAYER else f"{layer_type}: ") + ", ".join(parts)
