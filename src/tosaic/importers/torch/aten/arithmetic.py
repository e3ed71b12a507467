"""Element-wise operators of several operands, any of which may be a number."""

import math

from tosaic.importers.torch.table import define
from tosaic.ir import DType, Node
from tosaic.ops import (
    add,
    equal,
    greater,
    greater_equal,
    logical_not,
    maximum,
    minimum,
    mul,
    sub,
    where,
)
from tosaic.ops.composites import arithmetic, bitwise
from tosaic.ops.composites.arithmetic import differ, is_nan, times
from tosaic.ops.composites.functions import absolute
from tosaic.ops.composites.values import as_boolean, as_real


def _or_else(x: Node, other: Node) -> Node:
    return where(is_nan(x), other, x)


define({
    "add": lambda x, other, alpha: arithmetic.plus(x, times(other, alpha)),
    "mul": arithmetic.product,
    "div true_divide": lambda x, other, out, rounding_mode=None: (
        arithmetic.quotient(x, other, out.dtype, rounding_mode)
    ),
    "pow": arithmetic.power,
    "clamp clip clamp_min clamp_max": arithmetic.clamp,
    "where": lambda condition, self, other, out: (
        arithmetic.select(condition, self, other, out.dtype)
    ),
    "xlogy": arithmetic.xlogy,
    "hypot": arithmetic.hypot,
    "nan_to_num": arithmetic.nan_to_num,
    "sub": lambda x, other, alpha: sub(x, times(other, alpha)),
    "rsub": lambda x, other, alpha: sub(other, times(x, alpha)),
    "neg": lambda x: mul(x, -1),
    "square": lambda x: arithmetic.product(x, x),
    "floor_divide": lambda x, other, out: arithmetic.quotient(x, other, out.dtype, "floor"),
    "remainder": lambda x, other, out: arithmetic.remainder(x, other, out.dtype, "floor"),
    "fmod": lambda x, other, out: arithmetic.remainder(x, other, out.dtype, "trunc"),
    "maximum max.other": lambda x, other: maximum(x, other),
    "minimum min.other": lambda x, other: minimum(x, other),
    "fmax": lambda x, other: maximum(_or_else(x, other), _or_else(other, x)),
    "fmin": lambda x, other: minimum(_or_else(x, other), _or_else(other, x)),
    "angle": lambda x: where(greater(0, x), math.pi, 0.0),
    "copysign": lambda x, other: mul(absolute(x), where(greater(0, as_real(other)), -1.0, 1.0)),
    "lerp": lambda x, end, weight: add(x, mul(sub(end, x), weight)),
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "eq": lambda x, other: equal(x, other),
    "ne": differ,
    "gt": lambda x, other: greater(x, other),
    "ge": lambda x, other: greater_equal(x, other),
    "lt": lambda x, other: greater(other, x),
    "le": lambda x, other: greater_equal(other, x),
    "isnan": is_nan,
    "signbit": lambda x: greater(0, x),
    "logical_not": lambda x: logical_not(x),
    "logical_and": lambda x, other: minimum(as_boolean(x), as_boolean(other)),
    "logical_or": lambda x, other: maximum(as_boolean(x), as_boolean(other)),
    "logical_xor": lambda x, other: differ(as_boolean(x), as_boolean(other)),
    "bitwise_not": lambda x: logical_not(x) if x.dtype is DType.BOOL else sub(-1, x),
    "bitwise_and __and__": lambda x, other, out: bitwise.bitwise_and(x, other, out.dtype),
    "bitwise_or __or__": lambda x, other, out: bitwise.bitwise_or(x, other, out.dtype),
    "bitwise_xor __xor__": lambda x, other, out: bitwise.bitwise_xor(x, other, out.dtype),
    "bitwise_left_shift __lshift__": lambda x, other: bitwise.shifted(x, other, left=True),
    "bitwise_right_shift __rshift__": lambda x, other: bitwise.shifted(x, other, left=False),
})  # fmt: skip
