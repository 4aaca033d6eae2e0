"""The rows of a new learned table, and a table that takes the place of the model's own."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from torch_rope._core.checks import check_int
from torch_rope.encodings import LearnedEmbedding, LearnedGridEmbedding, SinusoidalEmbedding
from torch_rope.integrations.choice import Choice
from torch_rope.integrations.editing import Unrecognised, stock_class
from torch_rope.integrations.limits import replace_causal_squares
from torch_rope.integrations.report import Report
from torch_rope.integrations.stacks import Stack
from torch_rope.integrations.survey import Survey
from torch_rope.integrations.tables import Table, fill_table, table_shape

_LENGTH_KEYS = ("max_position_embeddings", "max_source_positions", "max_target_positions", "max_seq_len")
LearnedTable = LearnedEmbedding | LearnedGridEmbedding


def learned_table(
    stack: Stack, found: Survey, table: Table | None, previous: Any, choice: Choice, report: Report
) -> tuple[LearnedTable, str]:
    """The new table, and words for it. `previous` is the encoding of an earlier swap, or the model's table."""
    first = table.first if table else 0
    shape = table_shape(stack.module, table.path) if table else (0, found.width)
    report.needs_fine_tuning = True
    if choice.encoding is not None:
        report.notes.append("to keep the model's own rows at another length, pass 'learned' and length=")
        given = _checked(choice.encoding, found, first, table is not None)
        report.needs_fine_tuning = not (
            isinstance(previous, LearnedTable) and torch.equal(given.weight, previous.weight)
        )
        return given, f"the {given.max_positions:,} rows of the given table"
    if found.grid:
        present = getattr(previous, "grid", found.grid)
        grid: Any = present if choice.length is None else choice.length
        if not isinstance(grid, tuple | list) or len(grid) != 2:
            raise ValueError(f"length={grid!r} must be the (rows, columns) of patches, now {present}")
        if isinstance(previous, LearnedGridEmbedding):
            return copy.deepcopy(previous).resize(
                grid
            ), f"interpolated from {present} to {tuple(grid)} patches"
        return LearnedGridEmbedding(
            grid, shape[-1], prefix_tokens=first
        ), f"a random table of {tuple(grid)} patches"
    present = (
        getattr(previous, "max_positions", None) or (math.prod(shape[:-1]) - first) or _stated_length(stack)
    )
    if choice.length is None and not present:
        raise ValueError(
            "length=None, but the model states no maximum length; pass length= for a learned table"
        )
    length = check_int("length", present if choice.length is None else choice.length)
    if isinstance(previous, LearnedEmbedding):
        if choice.resize == "extend":
            report.needs_fine_tuning = length > present
            report.notes.append(
                f"input of up to {min(length, present):,} tokens gets the same rows as before"
            )
        return copy.deepcopy(previous).resize(
            length, choice.resize
        ), f"resized from {present:,} to {length:,} rows ({choice.resize})"
    new = LearnedEmbedding(length, shape[-1], index_offset=first)
    if not isinstance(previous, SinusoidalEmbedding):
        return new, f"a random table of {length:,} rows"
    new.weight.data = previous.rows(torch.arange(-first, length))
    report.needs_fine_tuning = False
    return new, f"a table of {length:,} rows that starts from the sinusoidal ones"


def as_encoding(stack: Stack, found: Survey, table: Table) -> LearnedTable:
    """The model's own table."""
    rows = table.rows(stack.module)
    with torch.device("meta"):
        if found.grid:
            encoding: LearnedTable = LearnedGridEmbedding(
                found.grid, rows.shape[1], prefix_tokens=table.first
            )
        else:
            encoding = LearnedEmbedding(len(rows) - table.first, rows.shape[1], index_offset=table.first)
    encoding.weight = nn.Parameter(rows, table.tensor(stack.module).requires_grad or table.kind != "learned")
    return encoding


def _stated_length(stack: Stack) -> Any:
    config = getattr(stack.module, "config", None)
    return next(filter(None, (getattr(config, key, None) for key in _LENGTH_KEYS)), None)


def _checked(given: Any, found: Survey, first: int, has_table: bool) -> LearnedTable:
    if not found.grid:
        if not isinstance(given, LearnedEmbedding):
            raise TypeError(f"encoding={given!r} is for images; a text model takes a LearnedEmbedding")
        if given.index_offset == first:
            return given
        with torch.device("meta"):
            shifted = LearnedEmbedding(given.max_positions, given.dim, index_offset=first)
        shifted.weight = nn.Parameter(
            nn.functional.pad(given.weight.detach()[given.index_offset :], (0, 0, first, 0))
        )
        return shifted
    if (
        not isinstance(given, LearnedGridEmbedding)
        or len(given.grid) != 2
        or (has_table and given.prefix_tokens != first)
    ):
        raise ValueError(
            f"encoding={given!r} must be a LearnedGridEmbedding of two axes, with prefix_tokens={first}"
        )
    return given


def set_native_table(
    model: nn.Module, stack: Stack, found: Survey, table: Table, new: LearnedTable, is_alone: bool
) -> None:
    """Write the rows where the model keeps its own, so that its stock code runs them. Raises if it cannot."""
    module, rows = stack.module, new.weight.detach()
    old_length = math.prod(table_shape(module, table.path)[:-1])
    is_resized = len(rows) != old_length or getattr(new, "grid", ()) != found.grid
    if is_resized and not stack.is_pretrained and found.grid:
        raise Unrecognised("its code has the size of its image written in")
    fill_table(module, table.path, rows, new.weight.requires_grad)
    if is_resized and not found.grid:
        replace_causal_squares(stack, old_length)
    if not is_resized or not stack.is_pretrained:
        return
    config = module.config
    is_saved = config is model.config or any(config is each for each in vars(model.config).values())
    if not is_saved or (is_alone and getattr(config, "is_encoder_decoder", False)):
        raise Unrecognised("the saved config has no size for this stack alone")
    with torch.device("meta"):
        before = stock_class(module)(copy.deepcopy(config))
    if found.grid:
        patch = module.get_submodule(found.patch_embedding).stride
        height, width = (count * size for count, size in zip(new.grid, patch, strict=True))  # type: ignore[arg-type]
        config.image_size = height if height == width else [height, width]
    else:
        keys = [
            key
            for key in _LENGTH_KEYS
            if getattr(config, key, None) in (old_length, old_length - table.first)
        ]
        for key in keys[-1:] if "decoder" in stack.roles else keys[:1]:
            setattr(config, key, getattr(config, key) + len(rows) - old_length)
    try:
        with torch.device("meta"):
            after = stock_class(module)(copy.deepcopy(config))
    except Exception as error:  # each class rejects a size in its own way
        raise Unrecognised(f"its config cannot state that size: {error}") from error
    if table.tensor(after).shape != table.tensor(module).shape:
        raise Unrecognised("its config cannot state that size")
    _follow(module, before, after)


def _follow(module: nn.Module, before: nn.Module, after: nn.Module) -> None:
    """Give `module` the sizes and the buffers of ids that differ between two stacks built from its config."""
    modules = dict(module.named_modules())
    for (name, old), new in zip(before.named_modules(), after.modules(), strict=True):
        if name not in modules:
            continue
        for key, value in vars(new).items():
            if isinstance(value, int | tuple | list) and value != vars(old).get(key):
                setattr(modules[name], key, value)
        for key, ids in new.named_buffers(recurse=False):
            if key.endswith("_ids") and ids.shape != getattr(old, key).shape:
                counted: Tensor = torch.arange(ids.shape[-1], device=getattr(modules[name], key).device).view(
                    ids.shape
                )
                setattr(modules[name], key, counted if "position" in key else torch.zeros_like(counted))
