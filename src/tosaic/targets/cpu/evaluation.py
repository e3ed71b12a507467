"""Expressions in NumPy. Each loop is an axis, the outermost last, so a whole nest runs at once."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tosaic.targets.cpu.expressions import Buffer, Expr, start_of
from tosaic.targets.cpu.primitives import PRIMITIVES

Array = NDArray[Any]
_AT_ONCE = 1 << 20
"""A fold takes its terms in stretches of about so many elements."""


class Scope:
    """The inside of one loop. An expression belongs to the innermost one that it varies with."""

    def __init__(self, memory: Mapping[Buffer, Array]) -> None:
        self._memory = memory
        self._parent: Scope | None = None
        self._index: Expr | None = None
        self._values: dict[Expr, Array] = {}
        self.shape: tuple[int, ...] = ()

    def inside(self, index: Expr, turns: range) -> "Scope":
        scope = Scope(self._memory)
        scope._parent, scope._index, scope.shape = self, index, (len(turns), *self.shape)
        column = np.arange(turns.start, turns.stop, dtype=np.int32)
        scope._values[index] = column.reshape(-1, *(1,) * len(self.shape))
        return scope

    def __call__(self, x: Expr) -> Array:
        scope = self
        while scope._parent and scope._index not in x.free:
            scope = scope._parent
        if x not in scope._values:
            scope._values[x] = np.asarray(scope._compute(x), np.float32 if x.real else np.int32)
        return scope._values[x]

    def _compute(self, x: Expr) -> Any:
        if x.op == "literal":
            return x.data
        if x.op.startswith("fold_"):
            return self._fold(x)
        args = [self(arg) for arg in x.args]
        if x.op == "load":  # Past a fold's count, where C has stopped, an offset may be anything.
            return self._memory[x.data].take(args[0], mode="clip")
        if x.op == "linear":
            terms = sorted(zip(args, x.data, strict=False), key=lambda term: term[0].size)
            return sum((arg * np.int64(factor) for arg, factor in terms), x.data[-1])
        return PRIMITIVES[x.op].compute(*args)

    def _fold(self, x: Expr) -> Array:
        (count, term), total = x.args, self(start_of(x))
        extent, stretch = int(self(count).max()), max(_AT_ONCE // math.prod(self.shape), 1)
        for start in range(0, extent, stretch):
            scope = self.inside(x.data, range(start, min(start + stretch, extent)))
            terms = np.where(scope(x.data) < self(count), scope(term), self(start_of(x)))
            total = _in_order(x.op.removeprefix("fold_"), total, terms)
        return total


def _in_order(op: str, total: Array, terms: Array) -> Array:
    """Float addition is not associative, and `sum` adds in pairs."""
    if op == "add" and len(terms) > terms[0].size:
        terms[0] += total
        return np.asarray(np.add.accumulate(terms, dtype=terms.dtype)[-1])
    if op == "add":
        return sum(terms, total)
    extreme = (np.fmax if op == "max" else np.fmin).reduce(terms)
    return np.asarray(PRIMITIVES[op].compute(extreme, total))
