"""Our kernel in place of a transformers `apply_rotary_pos_emb`.

Functions of one name and signature pair their channels in different ways, so each is recognised by what it
computes: every known way is tried on random input until one gives the same output.
"""

import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_rope._core.angles import CosSin
from torch_rope.encodings import RotaryEmbedding
from torch_rope.integrations.editing import Unrecognised
from torch_rope.integrations.rotary_tables import REAL_LAYOUTS, TableLayout, from_layout, origin_of, to_layout
from torch_rope.rotation import Geometry, rotate, use_backend

_COMPLEX_TABLES = ("freqs_cis", "freqs_ci")
_HEAD_AXIS = "unsqueeze_dim"
# The axis of the tokens, by the axis of the heads. Vision towers pass (tokens, heads, head_dim) instead.
_SEQ_DIM = {1: 2, 2: 1}
_WAYS: tuple[dict[str, bool], ...] = ({}, {"interleaved": True}, {"regroups": True}, {"backwards": True})


@dataclass(frozen=True)
class FusedRotation:
    """Takes the arguments of `stock`, and gives its result."""

    stock: Callable[..., Any]
    parameters: tuple[str, ...]
    inputs: tuple[str, ...]
    tables: tuple[str, ...]
    layout: TableLayout
    head_axis: int  # unless the call gives unsqueeze_dim
    interleaved: bool = False
    regroups: bool = False  # DeepSeek reads neighbouring pairs and writes split halves
    backwards: bool = False  # nanochat turns the other way
    partial: bool = False  # whether the stock function lets a head be wider than its table
    rotates_last: bool = False
    same_as_stock: bool = True  # False once the pairing or the width was changed on purpose

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        q, k, given = self.bind(args, kwargs)
        cos_sin = self._cos_sin([given[name] for name in self.tables])
        seq_dim = 0 if q.ndim == 3 else _SEQ_DIM.get(given.get(_HEAD_AXIS, self.head_axis))
        if cos_sin is None or seq_dim is None or not _one_row_per_token(cos_sin, q, k, seq_dim):
            if self.same_as_stock:
                return self.stock(*args, **kwargs)
            raise ValueError(f"q has shape {tuple(q.shape)}, which the swapped rotation cannot take")
        if self.backwards:
            cos_sin = CosSin(cos_sin.cos, -cos_sin.sin)
        if self.regroups:
            q, k = _split_halves(q), None if k is None else _split_halves(k)
        head_dim, rotary_dim = int(q.shape[-1]), 2 * int(cos_sin.cos.shape[-1])
        if rotary_dim > head_dim:
            raise ValueError(f"the tables rotate {rotary_dim} channels, but the model passes {head_dim}")
        start = head_dim - rotary_dim if self.rotates_last else 0
        q, k = rotate(q, k, cos_sin, Geometry(head_dim, rotary_dim, start, self.interleaved), seq_dim)
        return q if k is None else (q, k)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Any, dict[str, Any]]:
        """The first input, the second or None, and all arguments by name."""
        given = {**{self.parameters[index]: each for index, each in enumerate(args)}, **kwargs}
        return given[self.inputs[0]], given.get(self.inputs[1]) if len(self.inputs) > 1 else None, given

    def _cos_sin(self, tables: list[Tensor]) -> CosSin | None:
        origin = origin_of(tables)
        if origin is not None and origin.layout == self.layout:
            return origin.cos_sin
        return None if self.same_as_stock else from_layout(tuple(tables), self.layout)

    @property
    def pairs_neighbours(self) -> bool:
        return self.interleaved or self.regroups

    def paired(self, encoding: RotaryEmbedding) -> "FusedRotation":
        """With the encoding's pairing and width, whatever the stock function does."""
        return replace(self, interleaved=encoding.interleaved, regroups=False, same_as_stock=False)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FusedRotation":
        return self  # `stock` may be a module, and a copy of it would ask for a new attention class

    def __str__(self) -> str:
        return "neighbouring channels" if self.pairs_neighbours else "split halves"


def recognise(function: Callable[..., Any]) -> FusedRotation:
    # With the kernels package installed, transformers wraps these functions in modules.
    names = tuple(inspect.signature(getattr(function, "forward", function)).parameters)
    tables = ("cos", "sin") if {"cos", "sin"} <= set(names) else tuple(set(names) & set(_COMPLEX_TABLES))
    inputs = names[: min(map(names.index, tables), default=0)]
    # position_ids lingers in some signatures, unused; the probes show that nothing needs it.
    if not 1 <= len(inputs) <= 2 or set(names) - {*inputs, *tables, _HEAD_AXIS, "position_ids"}:
        raise Unrecognised("its arguments are not queries, keys and tables")
    layouts: tuple[TableLayout, ...] = REAL_LAYOUTS if len(tables) == 2 else ("complex",)
    for layout, head_axis, way in itertools.product(layouts, _SEQ_DIM, _WAYS):
        found = FusedRotation(function, names, inputs, tables, layout, head_axis, **way)
        if _agrees(found):
            break
    else:
        raise Unrecognised("it is not a rotation of channel pairs that we know")
    if _HEAD_AXIS in names and not _agrees(found, head_axis=3 - found.head_axis):
        raise Unrecognised(f"its {_HEAD_AXIS} is not the axis of the heads")
    for partial in (replace(found, partial=True), replace(found, partial=True, rotates_last=True)):
        agrees = _agrees(partial, extra_channels=4)
        if agrees is not False:
            return partial if agrees else found
    raise Unrecognised("it rotates a part of the head that is neither the first nor the last")


def _agrees(rotation: FusedRotation, head_axis: int | None = None, extra_channels: int = 0) -> bool | None:
    """Whether the kernel gives what the stock function gives. None if that rejects the input."""
    generator = torch.Generator().manual_seed(0)
    tokens, pairs = [2, 5], 6
    angles = torch.rand(*tokens, pairs, generator=generator, dtype=torch.float32) * 6
    arguments: dict[str, Any] = {} if head_axis is None else {_HEAD_AXIS: head_axis}
    arguments |= zip(
        rotation.tables, to_layout(CosSin(angles.cos(), angles.sin()), rotation.layout), strict=True
    )
    for name in rotation.inputs:
        shape = [*tokens, 2 * pairs + extra_channels]
        shape.insert(head_axis or rotation.head_axis, 3)
        arguments[name] = torch.randn(shape, generator=generator, dtype=torch.float32)
    try:
        theirs = rotation.stock(**arguments)
    except (RuntimeError, IndexError, ValueError, TypeError):
        return None
    with use_backend("torch"):  # the definition, which needs no compiling
        ours = replace(rotation, same_as_stock=False)(**arguments)
    try:
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
    except (AssertionError, TypeError):
        return False
    return True


def _one_row_per_token(cos_sin: CosSin, q: Tensor, k: Tensor | None, seq_dim: int) -> bool:
    """The stock functions also broadcast in ways that the kernel does not."""
    tokens = cos_sin.cos.shape
    if q.ndim not in (3, 4) or len(tokens) != q.ndim - 1:
        return False
    if tokens[-2] != q.shape[seq_dim] or tokens[0] not in (1, q.shape[0]):
        return False
    return k is None or (k.ndim == q.ndim and k.shape[seq_dim] == tokens[-2] and k.shape[-1] == q.shape[-1])


def _split_halves(x: Tensor) -> Tensor:
    return torch.cat((x[..., 0::2], x[..., 1::2]), -1)
