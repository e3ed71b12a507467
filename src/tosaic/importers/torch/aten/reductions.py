"""Reductions and scans."""

import math
from collections.abc import Callable, Sequence

import torch

from tosaic import ops
from tosaic.importers.torch import limits
from tosaic.importers.torch.aten.arithmetic import fixed_power
from tosaic.importers.torch.aten.functions import absolute, exp, log, log_add_exp, sqrt
from tosaic.importers.torch.table import builds, define
from tosaic.importers.torch.values import converted, real
from tosaic.ir import DType, Node, constant, high_precision

Dims = int | Sequence[int] | None
_MAX_SCAN_MATRIX = 1024
"""A running sum up to this length is one triangular matrix."""


def axes(x: Node, dim: Dims) -> list[int]:
    """None and the empty list both mean every axis."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return [axis % x.rank for axis in dims if x.rank]


def _count(x: Node, dim: Dims) -> int:
    return math.prod(x.shape[axis] for axis in axes(x, dim))


def line(x: Node, dim: int | None) -> tuple[Node, int]:
    """A tensor with at least one axis, and the axis to work along; None flattens."""
    return (ops.reshape(x, [-1]), 0) if dim is None or not x.rank else (x, dim % x.rank)


@builds("sum")
def total(x: Node, dim: Dims = None) -> Node | None:
    if not x.size:
        return None
    return ops.total(converted(x, DType.INT32) if x.dtype is DType.BOOL else x, axes(x, dim))


@builds("argmax")
def argmax(x: Node, dim: int | None) -> Node:
    x, axis = line(x, dim)
    return ops.ArgMax(axis)(converted(x, DType.INT32) if x.dtype is DType.BOOL else x)


@builds("argmin")
def argmin(x: Node, dim: int | None) -> Node:
    return argmax(ops.logical_not(x) if x.dtype is DType.BOOL else ops.mul(x, -1), dim)


def _quantifier(reduce: Callable[[Node, list[int]], Node]) -> Callable[..., Node]:
    """For `any` and `all` alone, an empty list means no axis."""
    return lambda x, dim=None: reduce(ops.cast(x, DType.BOOL), [] if dim == [] else axes(x, dim))


@builds("var")
def variance(
    x: Node, dim: Dims = None, unbiased: bool = True, correction: float | None = None
) -> Node:
    count, lost = _count(x, dim), unbiased if correction is None else correction
    spread = ops.variance(x, axes(x, dim))
    return ops.mul(spread, count / (count - lost) if count > lost else math.inf) if lost else spread


@builds("std")
def deviation(
    x: Node, dim: Dims = None, unbiased: bool = True, correction: float | None = None
) -> Node:
    with high_precision():
        spread = variance(x, dim, unbiased, correction)
    return sqrt(spread)


def _with_mean(statistic: Callable[..., Node]) -> Callable[..., list[Node]]:
    return lambda x, dim=None, unbiased=True, correction=None: [
        statistic(x, dim, unbiased, correction),
        ops.mean(x, axes(x, dim)),
    ]


@builds("logsumexp")
def logsumexp(x: Node, dim: Dims) -> Node:
    with high_precision():
        peak = ops.largest(x, axes(x, dim))
        excess = log(ops.total(exp(ops.sub(x, peak)), axes(x, dim)))
    return ops.add(peak, excess)


@builds("linalg_vector_norm")
def vector_norm(x: Node, ord: float, dim: Dims) -> Node:
    """The result is wide too, since it is nearly always a divisor."""
    over = axes(x, dim)
    with high_precision():
        if math.isinf(ord):
            return (ops.largest if ord > 0 else ops.smallest)(absolute(x), over)
        if ord == 0:
            return ops.total(real(ops.cast(x, DType.BOOL)), over)
        powers = fixed_power(x if ord % 2 == 0 else absolute(x), ord)
        return fixed_power(ops.total(powers, over), 1 / ord)


@builds("cdist _cdist_forward")
def distances(x: Node, x2: Node, p: float, **_: object) -> Node:
    rows, columns = (*x.shape[:-1], 1, -1), (*x2.shape[:-2], 1, *x2.shape[-2:])
    gaps = ops.sub(ops.reshape(x, rows), ops.reshape(x2, columns))
    limits.check_working(gaps.size)
    return vector_norm(gaps, p, -1)


@builds("prod")
def product(x: Node, dim: int | None = None) -> Node:
    x, axis = line(x, dim)
    with high_precision():
        while (size := x.shape[axis]) > 1:
            x = ops.mul(*ops.chunks(ops.pad(x, axis, 0, size % 2, 1), axis, 2))
    return x


def _scan(x: Node, dim: int, combine: Callable[[Node, Node], Node]) -> Node:
    """Running results of an associative operation, in log₂(n) steps."""
    x, axis = line(x, dim)
    size, reach = x.shape[axis], 1
    with high_precision():
        while reach < size:
            earlier, later = (ops.narrow(x, axis, start, size - reach) for start in (0, reach))
            x = ops.concat([ops.narrow(x, axis, 0, reach), combine(earlier, later)], axis)
            reach *= 2
    return x


@builds("cumsum")
def cumsum(x: Node, dim: int) -> Node:
    x, axis = line(x, dim)
    if x.dtype is not DType.FLOAT32 or x.shape[axis] > _MAX_SCAN_MATRIX:
        return _scan(x, axis, ops.add)
    return ops.map_axis(x, axis, torch.eye(x.shape[axis]).cumsum(0))


def positions(x: Node, axis: int) -> Node:
    shape = (x.shape[axis], *(1,) * (x.rank - 1 - axis))
    return constant(torch.arange(x.shape[axis]).reshape(shape), DType.INT32)


def _running_extreme(x: Node, dim: int, combine: Callable[[Node, Node], Node]) -> list[Node]:
    x, axis = line(x, dim)
    values = _scan(x, axis, combine)
    records = ops.where(ops.equal(x, values), positions(x, axis), 0)
    return [values, _scan(records, axis, ops.maximum)]


define({
    "mean": lambda x, dim=None: ops.mean(x, axes(x, dim)),
    "amax max": lambda x, dim=None: ops.largest(x, axes(x, dim)),
    "amin min": lambda x, dim=None: ops.smallest(x, axes(x, dim)),
    "any": _quantifier(ops.largest),
    "all": _quantifier(ops.smallest),
    "var_mean": _with_mean(variance),
    "std_mean": _with_mean(deviation),
    "softmax _softmax": lambda x, dim: ops.Softmax(line(x, dim)[1])(line(x, dim)[0]),
    "log_softmax _log_softmax": lambda x, dim: ops.log_softmax(*line(x, dim)),
    "cumprod": lambda x, dim: _scan(x, dim, ops.mul),
    "logcumsumexp": lambda x, dim: _scan(x, dim, log_add_exp),
    "cummax": lambda x, dim: _running_extreme(x, dim, ops.maximum),
    "cummin": lambda x, dim: _running_extreme(x, dim, ops.minimum),
})  # fmt: skip
