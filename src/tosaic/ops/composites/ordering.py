"""Sorts and searches. An NPU cannot branch, so these compare every pair and count."""

import torch

from tosaic import ops
from tosaic.ir import DType, Node, constant
from tosaic.ops import Operand
from tosaic.ops.composites.indexing import one_hot
from tosaic.ops.composites.limits import check_working
from tosaic.ops.composites.reductions import argmax, argmin, axes, line, positions
from tosaic.ops.composites.values import converted


def _pairs(x: Node, others: Node) -> tuple[Node, Node]:
    """Shapes in which each element of x meets each of `others` along its last axis."""
    check_working(x.size * others.shape[-1])
    rows = others.size // others.shape[-1]
    return ops.reshape(x, (rows, -1, 1)), ops.reshape(others, (rows, 1, -1))


def _count(booleans: Node, axis: int) -> Node:
    return ops.total(converted(booleans, DType.INT32), [axis])


def ranked(x: Node, dim: int | None, descending: bool, wanted: slice) -> list[Node]:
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


def topk(x: Node, k: int, dim: int, largest: bool) -> list[Node]:
    if k > 1:
        return ranked(x, dim, largest, slice(k))
    extreme, position = (ops.largest, argmax) if largest else (ops.smallest, argmin)
    return [extreme(x, axes(x, dim)), position(x, dim)]


def kth_value(x: Node, k: int, dim: int | None) -> list[Node]:
    return ranked(x, dim, False, slice(k - 1, k))


def median(x: Node, dim: int | None = None) -> list[Node]:
    flat, axis = line(x, dim)
    return kth_value(x, (flat.shape[axis] + 1) // 2, dim)


def search(edges: Node, x: Operand, right: bool) -> Node:
    x, edges = _pairs(x if isinstance(x, Node) else constant(x, edges.dtype), edges)
    return _count((ops.greater_equal if right else ops.greater)(x, edges), 2)


def is_among(x: Node, test_elements: Node, invert: bool) -> Node:
    found = ops.largest(ops.equal(*_pairs(x, ops.reshape(test_elements, [-1]))), [2])
    return ops.logical_not(found) if invert else found
