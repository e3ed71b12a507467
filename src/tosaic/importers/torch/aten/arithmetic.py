"""Element-wise operators of several operands, any of which may be a number."""

import math
from functools import reduce
from typing import TypeVar

import torch

from tosaic import ops
from tosaic.importers.torch.aten.functions import (
    absolute,
    exp,
    floor,
    is_odd,
    log,
    magnitude,
    reciprocal,
    rsqrt,
    sign,
    sqrt,
)
from tosaic.importers.torch.table import builds, define
from tosaic.importers.torch.values import converted, real
from tosaic.ir import DType, Node, TensorType, constant, high_precision
from tosaic.ops import Operand, equal, greater, greater_equal, logical_not, maximum, minimum, where

Scalable = TypeVar("Scalable", Node, Operand)

_MAX_PRODUCTS = 8
"""Whole powers up to this are written as products."""


def _real(x: Operand) -> Node:
    return real(x) if isinstance(x, Node) else constant(x)


def _boolean(x: Operand) -> Node:
    return ops.cast(x, DType.BOOL) if isinstance(x, Node) else constant(bool(x), DType.BOOL)


def times(x: Scalable, factor: float) -> Scalable:
    if not isinstance(x, Node):
        return x * factor
    if x.value is not None:
        return constant(x.value * factor, x.dtype)
    return x if factor == 1 else ops.mul(x, factor)


@builds("add")
def add(x: Node, other: Operand, alpha: float, out: TensorType) -> Node:
    return (maximum if out.dtype is DType.BOOL else ops.add)(x, times(other, alpha))


@builds("mul")
def mul(x: Node, other: Operand, out: TensorType) -> Node:
    return (minimum if out.dtype is DType.BOOL else ops.mul)(x, other)


def divide(x: Operand, other: Operand) -> Node:
    divisor = _real(other)
    if divisor.value is not None:
        return ops.mul(_real(x), constant(1 / divisor.value))
    return ops.div(_real(x), divisor)


def _floored(x: Node, y: Node) -> Node:
    """A product with 1/y can fall just short of an exact multiple, so the remainder corrects it."""
    with high_precision():
        guess = floor(divide(x, y))
        left = ops.mul(ops.sub(x, ops.mul(guess, y)), sign(y))
        correction = ops.sub(real(greater_equal(left, magnitude(y))), real(greater(0, left)))
    return ops.add(guess, correction)


def _whole_quotient(x: Node, y: Node, rounding_mode: str) -> Node:
    direction, dividend = ops.mul(sign(x), sign(y)), magnitude(x)
    if rounding_mode == "floor":  # A negative quotient's magnitude is rounded up.
        dividend = ops.sub(dividend, ops.mul(minimum(direction, 0), ops.sub(magnitude(y), 1)))
    return ops.mul(ops.Quotient()(*ops.matched(dividend, magnitude(y))), direction)


def _nodes(x: Operand, y: Operand, kind: DType) -> list[Node]:
    return [converted(t, kind) if isinstance(t, Node) else constant(t, kind) for t in (x, y)]


@builds("div true_divide")
def quotient(x: Operand, other: Operand, out: TensorType, rounding_mode: str | None = None) -> Node:
    x, y = _nodes(x, other, out.dtype)
    if rounding_mode and out.dtype is DType.INT32:
        return _whole_quotient(x, y, rounding_mode)
    if rounding_mode == "trunc":
        return ops.mul(ops.mul(_floored(magnitude(x), magnitude(y)), sign(x)), sign(y))
    return _floored(x, y) if rounding_mode == "floor" else divide(x, y)


def _remainder(x: Operand, y: Operand, out: TensorType, rounding_mode: str) -> Node:
    x, y = _nodes(x, y, out.dtype)
    with high_precision():
        multiple = ops.mul(quotient(x, y, out, rounding_mode), y)
    return ops.sub(x, multiple)


@builds("pow")
def power(x: Operand, exponent: Operand) -> Node:
    if isinstance(exponent, Node) and exponent.value is not None and exponent.size == 1:
        exponent = exponent.value.item()
    if isinstance(x, Node) and not isinstance(exponent, Node):
        return fixed_power(x, exponent)
    x, exponent = _real(x), _real(exponent)
    if x.value is not None and bool((x.value > 0).all()):
        with high_precision():
            logarithm = ops.mul(exponent, constant(x.value.log()))
        return exp(logarithm)
    # POW is undefined for a negative base, and for 0 to the power 0.
    base = where(equal(exponent, 0), 1.0, magnitude(x))
    size = ops.Pow()(*ops.matched(base, exponent))
    return where(minimum(greater(0, x), is_odd(exponent)), ops.mul(size, -1), size)


def fixed_power(x: Node, exponent: float) -> Node:
    if exponent == 0:
        return constant(torch.ones(x.shape), x.dtype)
    if exponent in (0.5, -0.5):
        return sqrt(x) if exponent > 0 else rsqrt(x)
    whole = float(exponent).is_integer()
    if whole and (abs(exponent) <= _MAX_PRODUCTS or x.dtype is DType.INT32):
        return reduce(ops.mul, [x if exponent > 0 else reciprocal(real(x))] * abs(int(exponent)))
    size = ops.Pow()(*ops.matched(absolute(x), exponent))
    return ops.mul(size, sign(x)) if whole and exponent % 2 else size


@builds("clamp clip clamp_min clamp_max")
def clamp(x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    if x.dtype is DType.FLOAT32 and not isinstance(min, Node) and not isinstance(max, Node):
        low, high = (
            -math.inf if min is None else float(min),
            math.inf if max is None else float(max),
        )
        return ops.Clamp(low if low < high else high, high)(x)
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


@builds("where")
def select(condition: Node, self: Operand, other: Operand, out: TensorType) -> Node:
    self, other = _nodes(self, other, out.dtype)
    if condition.value is not None and condition.size == 1:
        return ops.expand(self if condition.value.item() else other, out.shape)
    return where(_boolean(condition), self, other)


@builds("xlogy")
def xlogy(x: Operand, other: Operand) -> Node:
    return ops.mul(_real(x), log(where(equal(_real(x), 0), 1.0, _real(other))))


@builds("hypot")
def hypot(x: Node, other: Node) -> Node:
    with high_precision():
        squares = ops.add(ops.mul(x, x), ops.mul(other, other))
    return sqrt(squares)


def _is_nan(x: Node) -> Node:
    return logical_not(equal(x, x))


def _or_else(x: Node, other: Node) -> Node:
    return where(_is_nan(x), other, x)


@builds("nan_to_num")
def nan_to_num(x: Node, nan: float | None, posinf: float | None, neginf: float | None) -> Node:
    if x.dtype is not DType.FLOAT32:
        return x
    largest = torch.finfo(torch.float32).max
    y = where(_is_nan(x), nan or 0.0, x)
    y = y if posinf is None else where(greater(y, largest), posinf, y)
    y = y if neginf is None else where(greater(-largest, y), neginf, y)
    return ops.Clamp(-largest, largest)(y)


def _on_booleans(x: Node, result: Node) -> Node | None:
    """Bitwise operators are supported where they are logical ones."""
    return result if x.dtype is DType.BOOL else None


@builds("bitwise_and __and__")
def bitwise_and(x: Node, other: Operand, out: TensorType) -> Node | None:
    """Keeping an integer's lowest bits leaves a remainder."""
    if isinstance(other, int) and out.dtype is DType.INT32 and other > 0 == other & (other + 1):
        return _remainder(x, other + 1, out, "floor")
    return _on_booleans(x, minimum(x, other))


def _shifted(x: Operand, count: Operand, left: bool) -> Node | None:
    x, count = _nodes(x, count, DType.INT32)
    if count.value is None or not 0 <= count.value.min() <= count.value.max() <= 30:
        return None
    factor = constant(1 << count.value, DType.INT32)
    return ops.mul(x, factor) if left else _whole_quotient(x, factor, "floor")


def _differ(x: Operand, other: Operand) -> Node:
    return logical_not(equal(x, other))


define({
    "sub": lambda x, other, alpha: ops.sub(x, times(other, alpha)),
    "rsub": lambda x, other, alpha: ops.sub(other, times(x, alpha)),
    "neg": lambda x: ops.mul(x, -1),
    "square": lambda x: ops.mul(x, x),
    "floor_divide": lambda x, other, out: quotient(x, other, out, "floor"),
    "remainder": lambda x, other, out: _remainder(x, other, out, "floor"),
    "fmod": lambda x, other, out: _remainder(x, other, out, "trunc"),
    "maximum max.other": lambda x, other: maximum(x, other),
    "minimum min.other": lambda x, other: minimum(x, other),
    "fmax": lambda x, other: maximum(_or_else(x, other), _or_else(other, x)),
    "fmin": lambda x, other: minimum(_or_else(x, other), _or_else(other, x)),
    "angle": lambda x: where(greater(0, x), math.pi, 0.0),
    "copysign": lambda x, other: ops.mul(absolute(x), where(greater(0, _real(other)), -1.0, 1.0)),
    "lerp": lambda x, end, weight: ops.add(x, ops.mul(ops.sub(end, x), weight)),
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "eq": lambda x, other: equal(x, other),
    "ne": _differ,
    "gt": lambda x, other: greater(x, other),
    "ge": lambda x, other: greater_equal(x, other),
    "lt": lambda x, other: greater(other, x),
    "le": lambda x, other: greater_equal(other, x),
    "isnan": _is_nan,
    "signbit": lambda x: greater(0, x),
    "logical_not": lambda x: logical_not(x),
    "logical_and": lambda x, other: minimum(_boolean(x), _boolean(other)),
    "logical_or": lambda x, other: maximum(_boolean(x), _boolean(other)),
    "logical_xor": lambda x, other: _differ(_boolean(x), _boolean(other)),
    "bitwise_not": lambda x: logical_not(x) if x.dtype is DType.BOOL else ops.sub(-1, x),
    "bitwise_or __or__": lambda x, other: _on_booleans(x, maximum(x, other)),
    "bitwise_left_shift __lshift__": lambda x, other: _shifted(x, other, left=True),
    "bitwise_right_shift __rshift__": lambda x, other: _shifted(x, other, left=False),
    "bitwise_xor __xor__": lambda x, other: _on_booleans(x, _differ(x, other)),
})  # fmt: skip
