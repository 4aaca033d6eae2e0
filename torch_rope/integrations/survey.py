"""Find where a stack attends, by watching it run."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from torch_rope.integrations import relay, seam
from torch_rope.integrations.editing import Unrecognised, stock_class, temporarily
from torch_rope.integrations.layers import Layer
from torch_rope.integrations.stacks import BATCH, OTHER_TOKENS, TOKENS, Example, Stack, arguments_of, examples

_BIAS_ARGUMENTS = ("alibi", "position_bias")


@dataclass
class Survey:
    """Names are those within the stack."""

    example: Example
    attentions: dict[str, Layer] = field(default_factory=dict)
    cross_attentions: list[str] = field(default_factory=list)
    blocks: list[str] = field(default_factory=list)  # the layers that hold them, as checkpointing sees those
    first_block: str = ""
    seq_dim: int = 1  # of the hidden states
    width: int = 0
    causal: bool = False
    patch_embedding: str | None = None
    grid: tuple[int, ...] = ()
    bias_tables: list[str] = field(default_factory=list)  # looked up for each pair of tokens


@dataclass
class Call:
    """One call of a module, and what was seen inside it and not inside a child."""

    name: str
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any = None
    q: Any = None
    k: Any = None
    attended: bool = False
    by_registry: bool = False
    cached_keys: Tensor | None = None
    biases: list[Tensor] = field(default_factory=list)  # its masks, or all its scores if it writes them out


class _Watched(seam.LayerCall):
    def update_cache(self, cache: Any, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.module._calls[-1].cached_keys = k
        return cache.update(k, v, *args, **kwargs)

    def attend(self, attention: seam.Attention) -> tuple[Tensor, Any]:
        call = self.module._calls[-1]
        call.q, call.k, call.attended, call.by_registry = attention.q, attention.k, True, True
        call.biases = [attention.mask, attention.options.get("position_bias")]
        return super().attend(attention)


class _Watches:
    """Goes ahead of a class that may use transformers' registry."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call = _Watched(self, args, kwargs)
        call.has_attended = True  # if it does not, the mode finds how it attends
        takes_keywords = inspect.getfullargspec(inspect.unwrap(stock_class(self).forward)).varkw  # type: ignore[arg-type]
        if not takes_keywords:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        return call.run(super().forward, by_registry=True)  # type: ignore[misc]


class _Operations(TorchFunctionMode):
    def __init__(self, running: list[Call]) -> None:
        super().__init__()
        self.running = running

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        call = self.running[-1] if self.running else None
        if call is None or call.by_registry:
            pass
        elif function is F.scaled_dot_product_attention:
            given = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | kwargs
            call.q, call.k, call.biases, call.attended = (
                given["query"],
                given["key"],
                [given.get("attn_mask")],
                True,
            )
        elif call.q is None and (found := seam.operands(function, args, kwargs)):
            call.q, call.k = found[0], found[1].mT if found[2] else found[1]
        elif seam.is_softmax(function):
            for each in self.running[-2:]:  # the softmax may be a module
                if each.q is not None and not each.attended and _are_scores(args[0], each):
                    each.attended, each.biases = True, [args[0]]
        return function(*args, **kwargs)


def _are_scores(x: Tensor, call: Call) -> bool:
    return bool(
        x.shape[-2:] == (call.q.shape[-2], call.k.shape[-2])
        and x.shape[:-1].numel() == call.q.shape[:-1].numel()
    )


@contextmanager
def watching(stack: nn.Module, opens_seams: bool = True) -> Iterator[list[Call]]:
    """Yields a list that gets each call of a module, in the order in which they start.

    Without `opens_seams`, a layer keeps its class, and attention that is not made of torch's functions is missed.
    """
    calls: list[Call] = []
    running: list[Call] = []

    def enter(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        calls.append(Call(name, module, args, kwargs))
        running.append(calls[-1])

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        running.pop().output = output

    with temporarily(stack):
        for name, module in stack.named_modules():
            module.register_forward_pre_hook(partial(enter, name), with_kwargs=True)
            module.register_forward_hook(leave)
            if opens_seams and seam.uses_registry(module):
                module._calls = running  # type: ignore[assignment]
                seam.open_seam(module, _Watches, True)
        modules = set(stack.modules())
        with _Operations(running):
            yield calls
        if modules != set(stack.modules()):
            raise Unrecognised("it replaces its own modules while it runs")


def survey(stack: Stack) -> Survey:
    errors = []
    for example in examples(stack):
        try:
            with watching(stack.module) as calls:
                example.run(stack.module, **_cache_option(stack, example))
        except Unrecognised:
            raise
        except Exception as error:  # each model rejects a wrong guess in its own way
            errors.append(f"it does not run on input of shape {tuple(example.main.shape)}: {error}")
            continue
        found = _read(stack, example, calls)
        if found.attentions:
            return found
        errors.insert(
            0, "none of its modules attends by SDPA, or by a softmax of its first product of queries and keys"
        )
    raise Unrecognised(errors[0] if errors else "the size of its input is not known")


def _cache_option(stack: Stack, example: Example) -> dict[str, Any]:
    return (
        {"use_cache": True} if "use_cache" in dict(example.options) and "encoder" not in stack.roles else {}
    )


def _read(stack: Stack, example: Example, calls: list[Call]) -> Survey:
    found = Survey(example)
    is_text = stack.main_input in ("input_ids", "inputs")
    batch = BATCH if is_text else 1
    own: list[Call] = []
    for call in calls:
        if isinstance(call.module, nn.MultiheadAttention):
            _read_multihead(call)
        if not call.attended:
            continue
        queries, keys = call.q.shape[-2], call.k.shape[-2]
        if queries != keys:
            found.cross_attentions.append(call.name)
        elif call.q.ndim in (3, 4) and (not is_text or queries in (TOKENS, OTHER_TOKENS)):
            own.append(call)
        elif own or stack.is_pretrained:
            raise Unrecognised(f"{call.name} attends over {queries} slots for an input of {TOKENS} tokens")
    if not own:
        return found
    if shared := {call.name for call in own} & set(found.cross_attentions):
        raise Unrecognised(f"{shared.pop()} attends both within a sequence and across two")
    tokens = own[0].q.shape[-2]
    found.blocks = list(dict.fromkeys(_block_of(stack.module, call.name) for call in own))
    first = _first_block(stack.module, found.blocks[0], calls)
    states = relay.first_tensor(first.args, first.kwargs)
    if states is None or states.ndim != 3 or tokens not in states.shape[:2] or not states.is_floating_point():
        raise Unrecognised(
            f"{first.name or 'it'} does not take one vector for each of the tokens that attend"
        )
    found.first_block, found.width = first.name, states.shape[-1]
    found.seq_dim = 1 if states.shape[1] == tokens else 0
    before = calls[: next(index for index, call in enumerate(calls) if call is first)]
    patches_from = _read_grid(found, before, own) if stack.is_vision else None
    caches_keys = all(_caches_keys(call) for call in own)  # a layer may attend to the keys of another
    for call in own:
        found.attentions[call.name] = Layer(
            call.q.shape[:-2].numel() // batch,
            call.q.shape[-1],
            call.by_registry,
            caches_keys,
            "position_ids" in arguments_of(stack.module),
            patches_from,
            _bias_argument(call),
            "position_ids" in arguments_of(call.module),
        )
    found.causal = is_text and all(_ignores_later_tokens(call) for call in own if call.q.shape[-2] == TOKENS)
    found.bias_tables = list(dict.fromkeys(call.name for call in calls if _is_bias_table(call, tokens)))
    return found


def _read_multihead(call: Call) -> None:
    """torch's routine hides its steps from a mode. Its inputs stand for q and k."""
    module: Any = call.module
    given = dict(zip(("query", "key"), call.args, strict=False)) | call.kwargs
    call.q, call.k = (
        (x if module.batch_first else x.transpose(0, 1))[:, None, :, : module.head_dim].expand(
            -1, module.num_heads, -1, -1
        )
        for x in (given["query"], given["key"])
    )
    call.attended = True
    if call.q.shape == call.k.shape and not torch.equal(call.q, call.k):
        call.k = call.k[:, :, :0]


def _block_of(stack: nn.Module, attention: str) -> str:
    """The item of a list of layers that holds it, or else its parent."""
    parts = attention.split(".")
    for depth in range(len(parts)):
        if isinstance(stack.get_submodule(".".join(parts[:depth])), nn.ModuleList | nn.Sequential):
            return ".".join(parts[: depth + 1])
    return ".".join(parts[:-1]) or attention


def _first_block(stack: nn.Module, block: str, calls: list[Call]) -> Call:
    """In a hybrid model, it comes before the first one that attends."""
    holder = block.rpartition(".")[0]
    is_list = isinstance(stack.get_submodule(holder), nn.ModuleList)
    for call in calls:
        # An item that is itself a list is not called, and then its first item counts.
        if f"{call.name}.".startswith(f"{holder if is_list else block}.".lstrip(".")) and call.name:
            return call
    return calls[0]


def _read_grid(found: Survey, before: list[Call], own: list[Call]) -> int:
    convolutions = [call for call in before if isinstance(call.module, nn.Conv2d)]
    if not convolutions:
        raise Unrecognised(
            "no convolution cuts its image into patches, so their rows and columns are not known"
        )
    found.patch_embedding, found.grid = convolutions[-1].name, tuple(convolutions[-1].output.shape[-2:])
    counts = {call.q.shape[-2] - found.grid[0] * found.grid[1] for call in own}
    if len(counts) > 1 or min(counts) < 0:
        raise Unrecognised(
            "its layers attend to windows or selections of the patches, and not to all of them"
        )
    return int(counts.pop())


def _caches_keys(call: Call) -> bool:
    cached = call.cached_keys
    if cached is None:
        return not call.by_registry  # a layer that writes attention out has no other use for a cache
    return bool(cached.shape[2:] == call.k.shape[2:] and torch.equal(cached[:, 0], call.k[:, 0]))


def _bias_argument(call: Call) -> int | str | None:
    names = arguments_of(call.module)
    given: list[tuple[Any, Any]] = [*enumerate(call.args), *call.kwargs.items()]
    for where, value in given:
        name = where if isinstance(where, str) else names[min(where, len(names) - 1)]
        if name in _BIAS_ARGUMENTS and isinstance(value, Tensor) and value.ndim == 3 and value.shape[1] == 1:
            return where  # type: ignore[no-any-return]
    return None


def _ignores_later_tokens(call: Call) -> bool:
    out = call.output
    while not isinstance(out, Tensor):
        out = out[0]
    sizes = list(out.shape[:-1])
    if BATCH not in sizes or TOKENS not in sizes:
        return False
    rows = out.movedim((sizes.index(BATCH), sizes.index(TOKENS)), (0, 1))[:, :-1].float()
    return bool((rows[0] - rows[1]).norm() <= 1e-5 * rows.norm())


def _is_bias_table(call: Call, tokens: int) -> bool:
    ids = relay.first_tensor(call.args, {})
    return isinstance(call.module, nn.Embedding) and ids is not None and ids.shape[-2:] == (tokens, tokens)
