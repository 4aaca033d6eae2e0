"""Let a stack run without its table, and past the length or image size that the table set."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torch_rope.integrations.editing import add_mixin, all_or_nothing
from torch_rope.integrations.entry import UNLIMITED
from torch_rope.integrations.stacks import Example, Stack, arguments_of
from torch_rope.integrations.tables import Table, input_of, table_shape


class ReadsZeros:
    """Goes ahead of a module whose table is read by slicing: any slice is zeros, and takes no memory."""

    _swap_zeros: tuple[str, tuple[int, ...]]

    def spread_zeros(self: Any) -> None:
        name, shape = self._swap_zeros
        vars(self)[name] = dict(self.named_buffers(recurse=False))[name].new_zeros(()).expand(shape)

    def _apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)  # type: ignore[misc]
        self.spread_zeros()
        return self


def stand_ins(stack: Stack, table: Table) -> Iterator[None]:
    """Tries, in turn, what code that reads the emptied table may get. The state dict does not show it."""
    owner, shape = stack.module.get_submodule(table.owner), table_shape(stack.module, table.path)
    if table.use != "read":
        yield
    vars(owner)[table.name] = torch.zeros((), device="cpu")
    yield
    vars(owner)[table.name] = None
    yield
    add_mixin(owner, ReadsZeros)
    for size in (UNLIMITED, max(shape[:-1])):
        owner._swap_zeros = table.name, (*[size if each > 1 else 1 for each in shape[:-1]], shape[-1])  # type: ignore[assignment]
        owner.spread_zeros()  # type: ignore[operator]
        yield


class Band(nn.Module):
    """Stands for a square of booleans, of any size, from which a layer slices its causal mask."""

    empty: Tensor

    def __init__(self, square: Tensor) -> None:
        super().__init__()
        seen = int(square.flatten(0, -2)[-1].sum())
        self.window, self.ndim = UNLIMITED if seen == square.shape[-1] else seen, square.ndim
        self.register_buffer("empty", square.new_empty(0), persistent=False)

    def __getitem__(self, index: tuple[slice, ...]) -> Tensor:
        keys = torch.arange(index[-1].stop, device=self.empty.device)
        distance = keys[index[-2], None] - keys
        band = ((distance >= 0) & (distance < self.window)).to(self.empty.dtype)
        return band.view(*[1] * (self.ndim - 2), *band.shape)


def replace_causal_squares(stack: Stack, length: int) -> None:
    for module in list(stack.module.modules()):
        for name, square in list(module.named_buffers(recurse=False)):
            if square.shape[-2:] != (length, length) or square.numel() != length**2 or square.is_meta:
                continue
            band = Band(square)
            is_loaded = stack.is_pretrained and name in module.state_dict()  # stock loaders expect its key
            if not is_loaded and torch.equal(band[:length, :length], square):
                delattr(module, name)
                setattr(module, name, band.train(module.training))


def buffered_ids(stack: Stack, table: Table) -> tuple[str, ...]:
    """The arguments for `Entry.defaults`. A model whose first position is not 0 counts its own."""
    buffers = {name.rpartition(".")[2] for name, _ in stack.module.named_buffers()}
    names = ("token_type_ids",) if table.first else ("token_type_ids", "position_ids")
    return tuple(name for name in names if name in buffers and name in arguments_of(stack.module))


class CutsAnyImage:
    """Goes ahead of torchvision's ViT."""

    def _process_input(self: Any, x: Tensor) -> Tensor:
        return self.conv_proj(x).flatten(2).mT  # type: ignore[no-any-return]


def lift_image_limits(stack: nn.Module) -> None:
    for module in stack.modules():
        if hasattr(module, "strict_img_size"):  # timm
            module.strict_img_size = False  # type: ignore[assignment]
        if hasattr(module, "_process_input") and hasattr(module, "conv_proj"):
            add_mixin(module, CutsAnyImage)


def remaining_limit(stack: Stack, table: Table, example: Example, first_block: str) -> str | None:
    """What the stack's own code says to input that its table had no rows for, if it still refuses that."""
    length = math.prod(table_shape(stack.module, table.path)[:-1])
    if stack.is_vision:
        larger = nn.functional.pad(example.main, (0, example.main.shape[-1]))
    elif stack.main_input == "input_features":
        larger = example.main[..., : example.main.shape[-1] // 2]
    else:
        larger = example.constant(length + 1)
    try:
        input_of(stack, first_block, example, larger)
        return None
    except Exception as error:  # an assertion, or any error of the model's
        reason = str(error).partition("\n")[0]
    if not stack.is_pretrained and not stack.is_vision:
        holders = {"": stack.module, "config.": getattr(stack.module, "config", None)}
        limits = tuple(
            prefix + name
            for prefix, holder in holders.items()
            for name, value in getattr(holder, "__dict__", {}).items()
            if type(value) is int and value == length
        )
        for limit in limits:
            with suppress(Exception), all_or_nothing(stack.module):
                stack.module._swap_entry = replace(stack.module._swap_entry, limits=(limit,))
                input_of(stack, first_block, example, larger)
                example.run(stack.module)
                return None
    return reason
