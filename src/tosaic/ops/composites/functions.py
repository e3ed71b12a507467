"""Mathematical functions, from float TOSA's twelve.

An integer target turns each into one table, so they are written for accuracy in float32. No
branch, even one that is not chosen, gives NaN or infinity where the function itself is finite.
"""

import math

import torch

from tosaic.ir import DType, Node, constant, high_precision
from tosaic.ops import Clamp, Function, add, div, equal, greater, maximum, minimum, mul, sub, where
from tosaic.ops.composites.values import real

absolute, ceil, cos, erf = Function("ABS"), Function("CEIL"), Function("COS"), Function("ERF")
exp, floor, log, sin = Function("EXP"), Function("FLOOR"), Function("LOG"), Function("SIN")
reciprocal, rsqrt = Function("RECIPROCAL"), Function("RSQRT")
sigmoid, tanh = Function("SIGMOID"), Function("TANH")

TINY = torch.finfo(torch.float32).tiny
_NEAR_ZERO = 0.01
"""Within this of zero, three terms of a series are better than a difference of close numbers."""


def sqrt(x: Node) -> Node:
    return mul(x, rsqrt(add(x, TINY)))


def sign(x: Node) -> Node:
    if x.value is not None:
        return constant(x.value.sign(), x.dtype)
    if x.dtype is not DType.FLOAT32:
        return x if x.dtype is DType.BOOL else minimum(maximum(x, -1), 1)
    return sub(real(greater(x, 0)), real(greater(0, x)))


def magnitude(x: Node) -> Node:
    if x.value is not None:
        return constant(x.value.abs(), x.dtype)
    return absolute(x) if x.dtype is DType.FLOAT32 else maximum(x, sub(0, x))


def is_odd(whole: Node) -> Node:
    half = mul(whole, 0.5)
    return greater(half, floor(half))


def round_half_even(x: Node, decimals: int = 0) -> Node:
    if x.dtype is not DType.FLOAT32:
        return x
    if decimals:
        return mul(round_half_even(mul(x, 10.0**decimals)), 10.0**-decimals)
    below = floor(x)
    fraction = sub(x, below)
    up = maximum(greater(fraction, 0.5), minimum(equal(fraction, 0.5), is_odd(below)))
    return add(below, real(up))


def _with_series(x: Node, second: float, third: float, elsewhere: Node) -> Node:
    """x + second·x² + third·x³ near zero."""
    near = Clamp(-_NEAR_ZERO, _NEAR_ZERO)(x)
    series = mul(near, add(mul(near, add(mul(near, third), second)), 1))
    return where(greater(absolute(x), _NEAR_ZERO), elsewhere, series)


def log1p(x: Node) -> Node:
    return _with_series(x, -1 / 2, 1 / 3, log(add(x, 1)))


def expm1(x: Node) -> Node:
    return _with_series(x, 1 / 2, 1 / 6, sub(exp(x), 1))


def atan(x: Node) -> Node:
    """Refines a guess by the tangent of its error, which cubes that error each time."""
    x = Clamp(-1e9, 1e9)(x)
    angle = mul(div(x, add(absolute(x), 1)), math.pi / 2)
    for _ in range(2):
        c, s = cos(angle), sin(angle)
        angle = add(angle, div(sub(mul(x, c), s), add(c, mul(x, s))))
    return angle


def asin(x: Node) -> Node:
    return atan(mul(x, rsqrt(Clamp(TINY)(mul(sub(1, x), add(x, 1))))))


def asinh(x: Node) -> Node:
    root = sqrt(add(mul(x, x), 1))
    return mul(sign(x), log1p(add(absolute(x), div(mul(x, x), add(root, 1)))))


def atan2(y: Node, other: Node) -> Node:
    with high_precision():
        rise, run = absolute(y), absolute(other)
        longer = maximum(rise, run)
        angle = atan(div(minimum(rise, run), where(greater(longer, TINY), longer, 1)))
        angle = where(greater(rise, run), sub(math.pi / 2, angle), angle)
        angle = where(greater(0, other), sub(math.pi, angle), angle)
    return where(greater(0, y), mul(angle, -1), angle)


def sinc(x: Node) -> Node:
    angle = Clamp(1e-10)(absolute(mul(x, math.pi)))
    return div(sin(angle), angle)


def logit(x: Node, eps: float | None = None) -> Node:
    if eps is not None:
        x = (
            where(greater(eps, x), eps, Clamp(high=1 - eps)(x))
            if eps > 0.5
            else Clamp(eps, 1 - eps)(x)
        )
    return log(div(x, sub(1, x)))


def log_add_exp(x: Node, other: Node, base: float = math.e) -> Node:
    with high_precision():
        excess = log1p(exp(mul(absolute(sub(x, other)), -math.log(base))))
    return add(maximum(x, other), mul(excess, 1 / math.log(base)))


def acos(x: Node) -> Node:
    return sub(math.pi / 2, asin(x))


def acosh(x: Node) -> Node:
    return log(add(x, sqrt(mul(sub(x, 1), add(x, 1)))))


def atanh(x: Node) -> Node:
    return mul(sub(log1p(x), log1p(mul(x, -1))), 0.5)


def cosh(x: Node) -> Node:
    return mul(add(exp(x), exp(mul(x, -1))), 0.5)


def sinh(x: Node) -> Node:
    return mul(sub(expm1(x), expm1(mul(x, -1))), 0.5)


def tan(x: Node) -> Node:
    return div(sin(x), cos(x))
