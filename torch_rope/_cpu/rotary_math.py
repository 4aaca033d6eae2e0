"""The CPU kernel's arithmetic for one head and for one token's angles, as vector code."""

import math
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from torch_rope._core.angles import compute_dtype
from torch_rope._cpu.simd import INT64, Memory, Sum, Vector, chunks
from torch_rope.rotation.call import Geometry

LANES = 16
_PREFETCH_BYTES = 2048  # the processor's own prefetcher stops at each page


class Variant(NamedTuple):
    """What a kernel is compiled for. With a norm, `inverse` means the backward pass."""

    dtype: torch.dtype
    geometry: Geometry
    inverse: bool
    weight_dtype: torch.dtype | None
    num_axes: int  # 0 where the rows are given


class _Normalized(NamedTuple):
    """Reads like `Memory`, and applies the RMS norm on the way."""

    x: Memory
    weight: Memory
    inverse_rms: Vector

    def unit(self, index: Any, lanes: int) -> Vector:
        return self.x.load(index, lanes) * self.inverse_rms.pick([0] * lanes)

    def weights(self, index: Any, lanes: int) -> Vector:
        return self._widened(self.weight.load(index, lanes))

    def load(self, index: Any, lanes: int) -> Vector:
        return self.unit(index, lanes) * self.weights(index, lanes)

    def load_pairs(self, index: Any, lanes: int) -> list[Vector]:
        sides = zip(self.x.load_pairs(index, lanes), self.weight.load_pairs(index, lanes), strict=True)
        return [x * self.inverse_rms.pick([0] * lanes) * self._widened(weights) for x, weights in sides]

    def _widened(self, weights: Vector) -> Vector:
        kind = self.inverse_rms.value.type.element
        return weights.convert("fpext" if kind == ir.DoubleType() else "fptrunc", kind)


def emit_head(
    builder: ir.IRBuilder,
    variant: Variant,
    source: Any,
    target: Any,
    cos: Any,
    sin: Any,
    weight: Any,
    eps: Any,
    norm_input: Any,
    weight_grad: Any,
) -> None:
    """One head, forward or backward. Each argument after `variant` is an address, except `eps`."""
    wide, head_dim = compute_dtype(variant.dtype), variant.geometry.head_dim
    # A NaN takes its bits from an operand, and only the caller's rows and weights can be wider than the input.
    any_nan = variant.num_axes == 0 or variant.weight_dtype not in (None, variant.dtype)
    x, out = Memory(builder, source, variant.dtype), Memory(builder, target, variant.dtype, any_nan)
    rows = Memory(builder, cos, wide), Memory(builder, sin, wide)
    if variant.geometry.additive:
        for at, lanes in chunks(builder, 0, head_dim, LANES):
            out.store(at, x.load(at, lanes) + rows[0].load(at, lanes))
        return
    x.prefetch(_PREFETCH_BYTES, head_dim)
    if variant.weight_dtype is None:
        _rotate(variant, x, out, *rows)
        return
    weights = Memory(builder, weight, variant.weight_dtype)
    if not variant.inverse:
        _rotate(variant, _normalize(x, weights, eps, head_dim), out, *rows)
        return
    turned_back = Memory.on_stack(builder, head_dim, wide)
    _rotate(variant, x, turned_back, *rows)
    normalized = _normalize(Memory(builder, norm_input, variant.dtype), weights, eps, head_dim)
    _norm_gradients(turned_back, normalized, out, Memory(builder, weight_grad, wide), head_dim)


def _rotate(variant: Variant, x: Memory | _Normalized, out: Memory, cos: Memory, sin: Memory) -> None:
    builder = out.builder
    head_dim, rotary_dim, start, interleaved, _ = variant.geometry
    for pair, lanes in chunks(builder, 0, rotary_dim // 2, LANES):
        c, s = cos.load(pair, lanes), sin.load(pair, lanes)
        s = -s if variant.inverse else s
        if interleaved:
            at = builder.add(INT64(start), builder.add(pair, pair))
            first, second = x.load_pairs(at, lanes)
        else:
            at, partner = builder.add(INT64(start), pair), builder.add(INT64(start + rotary_dim // 2), pair)
            first, second = x.load(at, lanes), x.load(partner, lanes)
        first, second = (-second).call("fmuladd", s, first * c), second.call("fmuladd", c, first * s)
        if interleaved:
            out.store_pairs(at, first, second)
        else:
            out.store(at, first)
            out.store(partner, second)
    for begin, end in ((0, start), (start + rotary_dim, head_dim)):
        for at, lanes in chunks(builder, begin, end - begin, LANES):
            if isinstance(x, Memory) and x.dtype is out.dtype:
                out.store_raw(at, x.load_raw(at, lanes))
            else:
                out.store(at, x.load(at, lanes))


def _normalize(x: Memory, weight: Memory, eps: Any, head_dim: int) -> _Normalized:
    squares = Sum(x.builder, compute_dtype(x.dtype), LANES)
    for at, lanes in chunks(x.builder, 0, head_dim, LANES):
        values = x.load(at, lanes)
        squares.add_product(values, values)
    mean = squares.total() * (1 / head_dim)
    rms = (mean + Vector.repeat(x.builder, eps, 1).convert("fptrunc", mean.value.type.element)).call("sqrt")
    return _Normalized(x, weight, Vector(x.builder, rms.value.type([1.0])).emit("fdiv", rms))


def _norm_gradients(grad: Memory, x: _Normalized, out: Memory, weight_grad: Memory, head_dim: int) -> None:
    projection = Sum(out.builder, grad.dtype, LANES)
    for at, lanes in chunks(out.builder, 0, head_dim, LANES):
        product = grad.load(at, lanes) * x.unit(at, lanes)
        weight_grad.store(at, weight_grad.load(at, lanes) + product)
        projection.add_product(product, x.weights(at, lanes))
    mean = projection.total() * (1 / head_dim)
    for at, lanes in chunks(out.builder, 0, head_dim, LANES):
        along = x.unit(at, lanes) * mean.pick([0] * lanes)
        grad_x = grad.load(at, lanes).call("fmuladd", x.weights(at, lanes), -along)
        out.store(at, grad_x * x.inverse_rms.pick([0] * lanes))


def emit_row(
    builder: ir.IRBuilder, variant: Variant, row: Any, positions: Any, frequencies: Any, factor: Any
) -> None:
    """One token's row of the table, from its float64 position on each axis."""
    if variant.num_axes == 0:
        return
    _, rotary_dim, _, interleaved, additive = variant.geometry
    pairs = rotary_dim // 2
    out = Memory(builder, row, compute_dtype(variant.dtype))
    at, rates = Memory(builder, positions, torch.float64), Memory(builder, frequencies, torch.float64)
    for pair, lanes in chunks(builder, 0, pairs, LANES):
        terms = [
            at.load(INT64(axis), 1).pick([0] * lanes)
            * rates.load(builder.add(pair, INT64(axis * pairs)), lanes)
            for axis in range(variant.num_axes)
        ]
        cos, sin = _cos_sin(sum(terms[1:], terms[0]))
        cos, sin = (wave * Vector.repeat(builder, factor, lanes) for wave in (cos, sin))
        if additive and interleaved:
            out.store_pairs(builder.add(pair, pair), sin, cos)
        else:
            out.store(pair, sin if additive else cos)
            out.store(builder.add(pair, INT64(pairs)), cos if additive else sin)


def _cos_sin(angle: Vector) -> tuple[Vector, Vector]:
    """To float64 accuracy: take out whole turns, then quarter turns, and sum the Taylor series of the rest."""
    _, angle = _take_out(angle, 4)
    quarters, angle = _take_out(angle, 1)
    square = angle * angle
    cos, sin = _alternating_series(square, 0), _alternating_series(square, 1) * angle
    # Adding 1.5 * 2**52 leaves an integer's low bits at the bottom of the float.
    bits = (quarters + 1.5 * 2.0**52).convert("bitcast", INT64)
    odd, opposite = (bits.emit("lshr", bit).convert("trunc", ir.IntType(1)) for bit in (0, 1))
    cos, sin = odd.select(-sin, cos), odd.select(cos, sin)
    return opposite.select(-cos, cos), opposite.select(-sin, sin)


def _take_out(angle: Vector, quarters: int) -> tuple[Vector, Vector]:
    """The nearest whole number of steps of `quarters` quarter turns, and what is left of the angle."""
    step = quarters * math.pi / 2
    missing = quarters * math.cos(math.pi / 2)  # what rounding `step` to float64 lost
    count = (angle * (1 / step)).call("rint")
    return count, count.call("fma", -missing, count.call("fma", -step, angle))


def _alternating_series(square: Vector, first_power: int) -> Vector:
    """The sum of (-square) ** n / (2 n + first_power)!, with enough terms for an eighth of a turn."""
    return square.polynomial([(-1) ** n / math.factorial(2 * n + first_power) for n in range(9)])
