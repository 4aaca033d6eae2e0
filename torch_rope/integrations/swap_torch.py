"""`swap` for torch.nn's transformers and attention, with their weights kept."""

import copy
import re
from typing import Any

from torch import nn

from torch_rope._core.checks import check_int
from torch_rope.encodings import AbsoluteEncoding, LearnedEmbedding
from torch_rope.integrations.choice import Choice, Sizes, kind_of
from torch_rope.integrations.editing import Unrecognised, override, restore
from torch_rope.integrations.multihead import AddsToInputs, add_rows, release_heads, take_over_heads
from torch_rope.integrations.multihead import _avoid_fused_path as _avoid_fused_path  # pickles name it here
from torch_rope.integrations.report import Report
from torch_rope.integrations.stacks import Stack
from torch_rope.integrations.surgery import swap_of
from torch_rope.integrations.swap_stack import examine

_STACKS = (nn.TransformerEncoder, nn.TransformerDecoder)
_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_ENCODERS, _DECODERS = zip(_STACKS, _LAYERS, strict=True)
_TABLE_NAME = re.compile(
    r"(?i)(^|[._])(w?pe|pos|positions?|positional|(pos|position|row|col)_?e[mn]\w*)($|[._])"
)
_TABLE_CLASS = re.compile("Pos(ition(al)?)?(Enc|Emb)")


class AddsAtEntry:
    """Goes ahead of a stack or a layer, and adds an absolute encoding to its first argument."""

    position_encoding: AbsoluteEncoding
    _batch_first: bool

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if args:
            args = (add_rows(self.position_encoding, args[0], self._batch_first), *args[1:])
        else:
            name = "src" if "src" in kwargs else "tgt"
            kwargs[name] = add_rows(self.position_encoding, kwargs[name], self._batch_first)
        return super().forward(*args, **kwargs)  # type: ignore[misc]


def holds_only_torch_attention(stack: Stack) -> bool:
    """Whether the model attends with torch.nn's modules alone, and has no positions of its own before them."""
    hosts = _outermost(stack.module)
    if not hosts or swap_of(stack) is not None or stack.is_vision:
        return False
    inside = {module for host in hosts.values() for module in host.modules()}
    outside = {name: module for name, module in stack.module.named_modules() if module not in inside}
    if not outside or any(hasattr(module, "position_encoding") for module in inside):
        return True
    try:
        swap = examine(stack)
    except Unrecognised:
        return not any(_seems_positional(name, module) for name, module in outside.items())
    attentions = map(stack.module.get_submodule, swap.found.attentions)
    return swap.stock_kinds == ("none",) and inside.issuperset(attentions)


def _seems_positional(name: str, module: nn.Module) -> bool:
    """In a model that cannot be run, names are all there is to go by."""
    if isinstance(module, nn.Linear):
        return False
    tensors = (*module.named_parameters(name, False), *module.named_buffers(name, False))
    has_table = any(tensor.ndim > 1 and _TABLE_NAME.search(key) for key, tensor in tensors)
    return has_table or bool(
        name and (isinstance(module, AbsoluteEncoding) or _TABLE_CLASS.search(type(module).__name__))
    )


def _chosen_hosts(model: nn.Module, choice: Choice) -> dict[str, nn.Module]:
    hosts = _outermost(model)
    if choice.stack is not None:
        side: Any = {"encoder": _ENCODERS, "decoder": _DECODERS, "text": nn.Module}.get(choice.stack, ())
        if not (hosts := {name: host for name, host in hosts.items() if isinstance(host, side)}):
            raise ValueError(f"stack={choice.stack!r} is not a part of this {type(model).__name__}")
    return hosts


def torch_layers(model: nn.Module, choice: Choice) -> tuple[list[str], list[str]]:
    """The names of the self-attention modules that `swap_torch` serves, and of the layers that hold them."""
    hosts = _chosen_hosts(model, choice).items()
    attentions = [key for name, host in hosts for key in _self_attentions(name, host, Report(""))]
    return attentions, list(dict.fromkeys(name.rpartition(".")[0] for name in attentions))


def swap_torch(model: nn.Module, choice: Choice, report: Report) -> None:
    hosts = _chosen_hosts(model, choice)
    if (
        choice.kind in ("sinusoidal", "learned")
        and len(hosts) > 1
        and not all(isinstance(each, _STACKS) for each in hosts.values())
    ):
        raise ValueError(
            f"a {choice.kind} encoding is added once, at the input, and {list(hosts)} do not show where "
            "that is; swap the first of them alone"
        )
    for name, host in hosts.items():
        _swap_host(name, host, choice, report)
    if report.changed:
        report.notes.append("if your code adds a position encoding before this module, remove it")


def _outermost(module: nn.Module, name: str = "") -> dict[str, nn.Module]:
    if isinstance(module, (*_STACKS, *_LAYERS, nn.MultiheadAttention)):
        return {name: module}
    children = (_outermost(child, f"{name}.{key}".lstrip(".")) for key, child in module.named_children())
    return {key: host for found in children for key, host in found.items()}


def _swap_host(name: str, host: nn.Module, choice: Choice, report: Report) -> None:
    attentions = _self_attentions(name, host, report)
    first = next(iter(attentions.values()))
    for attention in attentions.values():
        choice.check_fits(_sizes(attention))
    previous = getattr(host, "position_encoding", None) or getattr(first, "position_encoding", None)
    encoding = _encoding(choice, first, previous)
    if encoding is previous:
        return
    report.needs_fine_tuning = True
    for module in host.modules():
        _remove_encoding(module)
    if encoding is None:
        report.changed[name] = f"no longer has {previous}"
        return
    weight = first.out_proj.weight
    encoding.to(weight.device, None if choice.kind == "rotary" else weight.dtype).train(host.training)
    if encoding.acts_on_input:
        host.position_encoding, host._batch_first = encoding, first.batch_first  # type: ignore[assignment]
        override(host, AddsToInputs if host is first else AddsAtEntry)
        report.changed[name] = f"adds {encoding} to its input"
        return
    for key, attention in attentions.items():
        take_over_heads(attention, key, encoding)
        # Only a layer, a name or the user's own choice of this module says that it is self-attention.
        attention._may_be_cross_attention = attention is host and bool(name) and "self" not in name  # type: ignore[assignment]
        report.changed[key] = (
            f"adds {encoding} to its scores"
            if encoding.acts_on_scores
            else f"rotates queries and keys with {encoding}"
        )
    if getattr(host, "use_nested_tensor", False):
        host.use_nested_tensor = False  # type: ignore[assignment]


def _self_attentions(name: str, host: nn.Module, report: Report) -> dict[str, nn.MultiheadAttention]:
    found = {}
    for key, module in host.named_modules(prefix=name):
        if isinstance(module, nn.MultiheadAttention):
            if module is host or key.endswith("self_attn"):
                found[key] = module
            else:
                report.left[key] = "cross-attention: its queries and keys are not in one sequence"
    if not found:
        raise ValueError(f"{name or 'model'} has no nn.MultiheadAttention named self_attn in its layers")
    return found


def _encoding(choice: Choice, attention: nn.MultiheadAttention, previous: Any) -> Any:
    if choice.encoding is not None:
        return choice.encoding
    if choice.kind == kind_of(previous) and choice.length in (None, getattr(previous, "max_positions", None)):
        return previous
    if choice.kind != "learned":
        return choice.computed(_sizes(attention))
    if choice.length is None:
        raise ValueError(
            "length=None, but a torch.nn module has no maximum length; pass length= for a learned table"
        )
    if isinstance(previous, LearnedEmbedding):
        return copy.deepcopy(previous).resize(choice.length, method=choice.resize)
    return LearnedEmbedding(check_int("length", choice.length), attention.embed_dim)


def _sizes(attention: nn.MultiheadAttention) -> Sizes:
    return Sizes(attention.embed_dim, attention.num_heads, attention.head_dim)


def _remove_encoding(module: nn.Module) -> None:
    release_heads(module)
    if isinstance(module, AddsAtEntry | AddsToInputs):
        del module.position_encoding
        restore(module)
