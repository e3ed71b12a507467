"""Sorts and searches. An NPU cannot branch, so these compare every pair and count."""

import torch

from tosaic import ops
from tosaic.importers.torch import limits
from tosaic.importers.torch.aten.indexing import one_hot
from tosaic.importers.torch.aten.reductions import argmax, argmin, axes, line, positions
from tosaic.importers.torch.table import builds, define
from tosaic.importers.torch.values import converted
from tosaic.ir import DType, Node, constant
from tosaic.ops import Operand


def _pairs(x: Node, others: Node) -> tuple[Node, Node]:
    """Shapes in which each element of x meets each of `others` along its last axis."""
    limits.check_working(x.size * others.shape[-1])
    rows = others.size // others.shape[-1]
    return ops.reshape(x, (rows, -1, 1)), ops.reshape(others, (rows, 1, -1))


def _count(booleans: Node, axis: int) -> Node:
    return ops.total(converted(booleans, DType.INT32), [axis])


def _ranked(x: Node, dim: int | None, descending: bool, wanted: slice) -> list[Node]:
    """The elements of the wanted ranks, and their positions. Ties keep their order."""
    x, axis = line(x, dim)
    x = ops.move_axis(x, axis, -1)
    size, (this, other) = x.shape[-1], _pairs(x, x)
    high, low = (other, this) if descending else (this, other)
    earlier = constant(torch.ones(size, size).tril(-1), DType.BOOL)
    before = ops.maximum(ops.greater(high, low), ops.minimum(ops.equal(high, low), earlier))
    places = one_hot(ops.reshape(_count(before, 2), (-1, size)), size)
    places = ops.take(places, -1, range(size)[wanted])
    values = ops.total(ops.where(places, this, 0), [1])
    indices = ops.total(ops.mul(converted(places, DType.INT32), positions(this, 1)), [1])
    return [ops.move_axis(ops.reshape(y, (*x.shape[:-1], -1)), -1, axis) for y in (values, indices)]


@builds("topk")
def topk(x: Node, k: int, dim: int, largest: bool, **_: object) -> list[Node]:
    if k > 1:
        return _ranked(x, dim, largest, slice(k))
    extreme, position = (ops.largest, argmax) if largest else (ops.smallest, argmin)
    return [extreme(x, axes(x, dim)), position(x, dim)]


@builds("kthvalue")
def kth_value(x: Node, k: int, dim: int | None) -> list[Node]:
    return _ranked(x, dim, False, slice(k - 1, k))


@builds("median")
def median(x: Node, dim: int | None = None) -> list[Node]:
    flat, axis = line(x, dim)
    return kth_value(x, (flat.shape[axis] + 1) // 2, dim)


@builds("searchsorted")
def search(edges: Node, self: Operand, right: bool, side: str | None = None) -> Node:
    x, edges = _pairs(self if isinstance(self, Node) else constant(self, edges.dtype), edges)
    return _count((ops.greater_equal if right or side == "right" else ops.greater)(x, edges), 2)


@builds("isin.Tensor_Tensor")
def is_among(x: Node, test_elements: Node, invert: bool, **_: object) -> Node:
    found = ops.largest(ops.equal(*_pairs(x, ops.reshape(test_elements, [-1]))), [2])
    return ops.logical_not(found) if invert else found


define({
    "sort": lambda x, dim, descending, **_: _ranked(x, dim, descending, slice(None)),
    "max.dim": lambda x, dim: topk(x, 1, dim, largest=True),
    "min.dim": lambda x, dim: topk(x, 1, dim, largest=False),
    "bucketize": lambda x, boundaries, right, **_: search(boundaries, x, right),
})  # fmt: skip
