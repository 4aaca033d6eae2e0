"""A table of positions that a stack adds to its input: finding it, and taking it out."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torch_rope.integrations import relay
from torch_rope.integrations.editing import Unrecognised, stock_class, temporarily
from torch_rope.integrations.stacks import TOKENS, Example, Stack
from torch_rope.integrations.survey import Survey

RESAMPLE = "interpolate_pos_encoding"  # the method with which transformers' ViTs fit their table to an image
_WRAPPED = re.compile(r"\b(base_layer|original_module|modules_to_save|parametrizations)\.|_(orig|mask)$")


@dataclass(frozen=True)
class Table:
    """As a saved record holds it.

    `use` says how the stack gets rows: its module is "called" for them, a method gives them "resampled" for an
    image, or the tensor is "read" by other code.
    """

    path: str
    use: str
    first: int = 0  # the row of the first token, or of the first patch
    kind: str = "learned"

    @property
    def owner(self) -> str:
        return self.path.rpartition(".")[0]

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    def tensor(self, stack: nn.Module) -> Tensor:
        return getattr(stack.get_submodule(self.owner), self.name)  # type: ignore[no-any-return]

    def rows(self, stack: nn.Module) -> Tensor:
        """(rows, width)."""
        return self.tensor(stack).detach().flatten(0, -2)


def takes_ids(module: nn.Module) -> bool:
    return stock_class(module).forward is nn.Embedding.forward


class Reached(Exception):
    """Ends a run at the module that it was for."""


def input_of(stack: Stack, name: str, example: Example, main: Tensor) -> Tensor:
    """What a submodule is given."""

    def stop(module: nn.Module, args: Any, kwargs: Any) -> None:
        raise Reached(relay.first_tensor(args, kwargs))

    with temporarily(stack.module):
        stack.module.get_submodule(name).register_forward_pre_hook(stop, with_kwargs=True)
        try:
            example.run(stack.module, main)
        except Reached as reached:
            return reached.args[0]  # type: ignore[no-any-return]
    raise Unrecognised(f"{name} is not called on every input")


def input_shows_position(stack: Stack, found: Survey) -> bool:
    """Whether the first layer can tell equal tokens apart. Convolutions may mark the ends of a sequence."""
    states = input_of(stack, found.first_block, found.example, found.example.constant())
    tokens = states.movedim(found.seq_dim, 1)[0].float()
    inner = tokens[-math.prod(found.grid) :] if found.grid else tokens[1:-1]
    return bool((inner - inner[0]).norm() > max(1e-5, torch.finfo(states.dtype).eps / 4) * inner.norm())


def find_table(stack: Stack, found: Survey) -> Table | None:
    """The tensor without whose differing rows equal tokens reach the first layer as equal vectors."""
    if not input_shows_position(stack, found):
        return None
    path = next(
        (path for path in _candidates(stack.module, found) if _is_the_cause(stack, found, path)), None
    )
    if path is None:
        raise Unrecognised(
            f"equal tokens reach {found.first_block} as different vectors, and no one table is the cause; a "
            "table may be offloaded, or the positions may be computed in another way"
        )
    if _WRAPPED.search(path):
        raise Unrecognised(f"{path} is pruned, or wrapped in an adapter; swap before doing either")
    return _described(stack, found, path)


def _is_the_cause(stack: Stack, found: Survey, path: str) -> bool:
    owner, name = _place(stack.module, path)
    tensor = getattr(owner, name).detach()
    with temporarily(stack.module), suppress(RuntimeError, IndexError):
        set_tensor(owner, name, tensor.flatten(0, -2)[-1].expand(tensor.shape).contiguous())
        return not input_shows_position(stack, found)
    return False


def _place(stack: nn.Module, path: str) -> tuple[Any, str]:
    owner, _, name = path.rpartition(".")
    return stack.get_submodule(owner), name


def _candidates(stack: nn.Module, found: Survey) -> list[str]:
    layers = found.first_block.rpartition(".")[0] or found.first_block
    is_list = isinstance(stack.get_submodule(layers), nn.ModuleList)
    inside = tuple(f"{name}." for name in ([layers] if is_list else found.blocks))
    sizes = {
        f"{prefix}.{name}".lstrip("."): tensor.numel()
        for prefix, module in stack.named_modules()
        if not f"{prefix}.".startswith(inside) and not isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d)
        for name, tensor in (
            *vars(module).items(),
            *module.named_parameters("", False),
            *module.named_buffers("", False),
        )
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and not tensor.is_meta
        if tensor.shape[:-1].numel() > 1
    }
    # Names only set the order, which spares a copy of the large table of tokens.
    return sorted(sizes, key=lambda path: ("pos" not in path.lower(), sizes[path]))


def _described(stack: Stack, found: Survey, path: str) -> Table:
    table = Table(path, "read")
    owner, rows = stack.module.get_submodule(table.owner), table.rows(stack.module)
    use, first = "read", 0
    if found.grid:
        first = len(rows) - math.prod(found.grid)
        use = "resampled" if resampler(stack.module, table) else use
        if first < 0:
            raise Unrecognised(f"{path} has {len(rows)} rows for {found.grid} patches")
    if use == "read" and (takes_ids(owner) or (stack.is_pretrained and not list(owner.children()))):
        outputs: list[Any] = []
        with temporarily(stack.module):
            owner.register_forward_hook(lambda module, args, output: outputs.append(output), prepend=True)
            input_of(stack, found.first_block, found.example, found.example.main)
        if outputs and isinstance(outputs[0], Tensor) and outputs[0].shape[-1] == rows.shape[-1]:
            distances = (rows.float() - outputs[0].flatten(0, -2)[0].float()).norm(dim=-1)
            if distances.min() == 0:
                use, first = "called", first if found.grid else int(distances.argmin())
    return Table(path, use, first, "sinusoidal" if _are_waves(rows[first : first + TOKENS]) else "learned")


def resampler(stack: nn.Module, table: Table) -> nn.Module | None:
    near = map(stack.get_submodule, (table.owner, table.owner.rpartition(".")[0]))
    return next((module for module in near if hasattr(module, RESAMPLE)), None)


def _are_waves(rows: Tensor) -> bool:
    """Sines and cosines, in halves or in turn, lie on unit circles."""
    squares = rows[:, : rows.shape[1] // 2 * 2].float().square()
    sums = (squares.unflatten(1, (2, -1)).sum(1), squares.unflatten(1, (-1, 2)).sum(2))
    return any(bool((each - 1).abs().max() < 0.02) for each in sums)


def set_tensor(owner: nn.Module, name: str, tensor: Tensor, trainable: bool | None = None) -> None:
    """As a parameter or else as a buffer, which is saved if the old tensor was."""
    is_saved = name in owner.state_dict(keep_vars=True)
    vars(owner).pop(name, None)
    with suppress(AttributeError):
        delattr(owner, name)
    if trainable is None:
        owner.register_buffer(name, tensor, persistent=is_saved)
    else:
        owner.register_parameter(name, nn.Parameter(tensor, trainable))


def _with_rows(shape: tuple[int, ...], rows: int) -> list[int]:
    longest = max(range(len(shape) - 1), key=shape.__getitem__)
    return [rows if axis == longest else size for axis, size in enumerate(shape)]


def empty_table(stack: nn.Module, path: str) -> None:
    """Saved under the table's key, a tensor with no rows makes stock loading fail on its shape."""
    owner, name = _place(stack, path)
    owner._table_shape = shape = table_shape(stack, path)
    set_tensor(owner, name, getattr(owner, name).new_empty(_with_rows(shape, 0)).detach())


def table_shape(stack: nn.Module, path: str) -> tuple[int, ...]:
    """The shape that it has, or had."""
    owner, name = _place(stack, path)
    return vars(owner).get("_table_shape") or tuple(getattr(owner, name).shape)


def fill_table(stack: nn.Module, path: str, rows: Tensor, trainable: bool | None = True) -> None:
    """Undo `empty_table`, with (rows, width) values."""
    owner, name = _place(stack, path)
    shape = _with_rows(table_shape(stack, path), len(rows))
    vars(owner).pop("_table_shape", None)
    set_tensor(owner, name, rows.to(getattr(owner, name), copy=True).view(shape), trainable)
    if isinstance(owner, nn.Embedding):
        owner.num_embeddings = len(rows)
