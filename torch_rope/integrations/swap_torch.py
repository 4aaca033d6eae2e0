"""`swap` for torch.nn's transformers and attention, with their weights kept."""

import copy
import re
from typing import Any

from torch import Tensor, nn

from torch_rope._core.checks import check_int
from torch_rope._core.compat import remove_pre_hook
from torch_rope.encodings import AbsoluteEncoding, LearnedEmbedding
from torch_rope.integrations.choice import Choice, kind_of
from torch_rope.integrations.editing import override, restore, stock_class
from torch_rope.integrations.multihead import AddsToInputs, RotatesHeads, add_rows
from torch_rope.integrations.report import Report

_STACKS = (nn.TransformerEncoder, nn.TransformerDecoder)
_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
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


def swap_torch(model: nn.Module, choice: Choice, report: Report) -> None:
    hosts = _outermost(model)
    if not hosts:
        raise ValueError(
            f"model is a {type(model).__name__} that holds neither a transformers model nor torch.nn "
            "attention; in attention of your own, call RotaryEmbedding on q and k"
        )
    _check_surroundings(model, hosts)
    if (
        choice.kind != "rotary"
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


def _check_surroundings(model: nn.Module, hosts: dict[str, nn.Module]) -> None:
    """Refuse a model in which swapping the attention alone would not give the encoding that was asked for."""
    kind = type(model).__name__
    if hasattr(model, "save_pretrained"):
        raise ValueError(
            f"model is a {kind}, whose save_pretrained would not record a swap; swap its torch.nn attention "
            "where that is built, so that loading does so too"
        )
    inside = {module for host in hosts.values() for module in host.modules()}
    widths = {module.embed_dim for module in inside if isinstance(module, nn.MultiheadAttention)}
    outside = {name: module for name, module in model.named_modules() if module not in inside}
    images = "for image patches, build attention with RotaryEmbedding.axial and grid_positions"
    for name, module in outside.items():
        is_strided = isinstance(module, nn.Conv2d | nn.Conv3d) and min(module.stride[-2:]) > 1
        if is_strided and module.kernel_size == module.stride and module.out_channels in widths:
            raise ValueError(f"{name} cuts images into patches, and swap counts along one axis; {images}")
    for name, module in outside.items():
        if table := _table_in(name, module, widths):
            raise ValueError(
                f"{table} seems to be a position encoding that {kind} adds itself, and it would stay. For "
                f"a sequence, remove it first, or swap {', '.join(hosts)} alone if it is none; {images}"
            )


def _table_in(name: str, module: nn.Module, widths: set[int]) -> str | None:
    if name and (isinstance(module, AbsoluteEncoding) or _TABLE_CLASS.search(type(module).__name__)):
        return name
    if isinstance(module, nn.Linear):
        return None
    for key, tensor in (*module.named_parameters(name, False), *module.named_buffers(name, False)):
        if tensor.ndim > 1 and tensor.shape[-1] in widths and _TABLE_NAME.search(key):
            return key
    return None


def _outermost(module: nn.Module, name: str = "") -> dict[str, nn.Module]:
    if isinstance(module, (*_STACKS, *_LAYERS, nn.MultiheadAttention)):
        return {name: module}
    children = (_outermost(child, f"{name}.{key}".lstrip(".")) for key, child in module.named_children())
    return {key: host for found in children for key, host in found.items()}


def _swap_host(name: str, host: nn.Module, choice: Choice, report: Report) -> None:
    attentions = _self_attentions(name, host, report)
    first = next(iter(attentions.values()))
    for attention in attentions.values():
        choice.check_fits(attention.embed_dim, attention.head_dim)
    previous = getattr(host, "position_encoding", None) or getattr(first, "position_encoding", None)
    encoding = _encoding(choice, first, previous)
    if encoding is previous:
        return
    report.needs_fine_tuning = True
    for module in host.modules():
        _remove_encoding(module)
    weight = first.out_proj.weight
    encoding.to(weight.device, weight.dtype if choice.kind == "learned" else None).train(host.training)
    if choice.kind != "rotary":
        host.position_encoding, host._batch_first = encoding, first.batch_first  # type: ignore[assignment]
        override(host, AddsToInputs if host is first else AddsAtEntry)
        report.changed[name] = f"adds {encoding} to its input"
        return
    for key, attention in attentions.items():
        if stock_class(attention).forward is not nn.MultiheadAttention.forward:
            raise ValueError(
                f"{key or 'model'} has a forward of its own; call RotaryEmbedding on q and k there"
            )
        if attention.bias_k is not None or attention.add_zero_attn:
            raise ValueError(
                f"{key or 'model'} has add_bias_kv or add_zero_attn, whose extra key has no position"
            )
        attention.position_encoding = encoding
        # Only a layer, a name or the user's own choice of this module says that it is self-attention.
        attention._may_be_cross_attention = attention is host and bool(name) and "self" not in name  # type: ignore[assignment]
        attention.register_forward_pre_hook(_avoid_fused_path)
        override(attention, RotatesHeads)
        report.changed[key] = f"rotates queries and keys with {encoding}"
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
        return choice.computed(attention.embed_dim, attention.head_dim)
    if choice.length is None:
        raise ValueError(
            "length=None, but a torch.nn module has no maximum length; pass length= for a learned table"
        )
    if isinstance(previous, LearnedEmbedding):
        return copy.deepcopy(previous).resize(choice.length, method=choice.resize)
    return LearnedEmbedding(check_int("length", choice.length), attention.embed_dim)


def _remove_encoding(module: nn.Module) -> None:
    if isinstance(module, AddsAtEntry | AddsToInputs | RotatesHeads):
        del module.position_encoding
        remove_pre_hook(module, _avoid_fused_path)
        restore(module)


def _avoid_fused_path(module: nn.Module, args: tuple[Tensor, ...]) -> None:
    """In eval mode an encoder layer skips its attention's forward, unless one of its modules has a hook."""
