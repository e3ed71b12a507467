"""Scalar expressions of float32 and int32, in loop indices and the elements of buffers.

Every primitive is one operation that IEEE 754 rounds in only one way, so C and NumPy agree to the
bit. Integers are kept as linear forms with bounds, which is what makes a reshape cost nothing.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from tosaic.ir import DType, Shape


@dataclass(frozen=True, eq=False)
class Buffer:
    dtype: DType
    size: int
    content: bytes | None = field(default=None, repr=False)
    """If it is constant."""

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.bits // 8

    @property
    def c_type(self) -> str:
        return "float" if self.dtype is DType.FLOAT32 else f"{self.dtype}_t"


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    """Equal expressions are one object. A boolean is the integer 0 or 1."""

    op: str
    args: tuple["Expr", ...]
    real: bool
    data: Any
    """A literal's value, a load's buffer, a linear form's factors and offset, or a fold's index."""
    low: float
    high: float
    """Bounds, for an integer."""
    free: frozenset["Expr"]
    """The indices that it varies with."""

    def __add__(self, other: "Value") -> "Expr":
        x, y = _alike(self, other)
        return make("add", x, y) if x.real else linear([(x, 1), (y, 1)])

    def __sub__(self, other: "Value") -> "Expr":
        x, y = _alike(self, other)
        return make("sub", x, y) if x.real else linear([(x, 1), (y, -1)])

    def __mul__(self, other: "Value") -> "Expr":
        x, y = _alike(self, other)
        if y.op == "literal" and (y.data == 1 or not y.real):
            return x if y.data == 1 else linear([(x, y.data)])
        return make("mul", x, y)

    def __truediv__(self, other: "Value") -> "Expr":
        return make("div", *_alike(as_real(self), other))

    def __floordiv__(self, divisor: int) -> "Expr":
        """Of an integer that is never negative."""
        terms, offset = _terms(self)
        whole = [(x, k // divisor) for x, k in terms.items() if k % divisor == 0]
        rest = linear([(x, k) for x, k in terms.items() if k % divisor], offset % divisor)
        if rest.low < 0:
            return _quotient(self, divisor)
        return linear([*whole, (_quotient(rest, divisor), 1)], offset // divisor)

    def __mod__(self, divisor: int) -> "Expr":
        return self - self // divisor * divisor

    def __radd__(self, other: float) -> "Expr":
        return self + other

    def __rsub__(self, other: float) -> "Expr":
        return literal(other) - self

    def __rmul__(self, other: float) -> "Expr":
        return self * other

    def __rtruediv__(self, other: float) -> "Expr":
        return literal(other) / self

    def __neg__(self) -> "Expr":
        return self * -1

    def __lt__(self, other: "Value") -> "Expr":
        x, y = _alike(self, other)
        return _comparison("less", x, y, always=x.high < y.low, never=x.low >= y.high)

    def __le__(self, other: "Value") -> "Expr":
        x, y = _alike(self, other)
        return _comparison("at_most", x, y, always=x.high <= y.low, never=x.low > y.high)

    def __gt__(self, other: "Value") -> "Expr":
        return literal(other) < self

    def __ge__(self, other: "Value") -> "Expr":
        return literal(other) <= self

    def __and__(self, other: "Expr") -> "Expr":
        return minimum(self, other)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no value until it runs")


Value = Expr | float
_interned: WeakValueDictionary[Hashable, Expr] = WeakValueDictionary()


def make(
    op: str,
    *args: Expr,
    real: bool | None = None,
    data: Hashable = None,
    low: float = -math.inf,
    high: float = math.inf,
) -> Expr:
    real = args[-1].real if real is None else real
    key = (op, args, real, data.hex() if isinstance(data, float) else data)
    free = frozenset[Expr]().union(*(x.free for x in args)) - {data}
    return _interned.setdefault(key, Expr(op, args, real, data, low, high, free))


def literal(value: Value) -> Expr:
    if isinstance(value, Expr):
        return value
    if isinstance(value, float):
        with np.errstate(over="ignore"):
            return make("literal", real=True, data=float(np.float32(value)))
    return make("literal", real=False, data=int(value), low=value, high=value)


def index(extent: int) -> Expr:
    """A new loop index."""
    return literal(0) if extent == 1 else _variable(extent, extent - 1)


def _variable(extent: int, last: float) -> Expr:
    variable = Expr("index", (), False, extent, 0, last, frozenset())
    object.__setattr__(variable, "free", frozenset([variable]))
    return variable


def load(buffer: Buffer, offset: Expr) -> Expr:
    if buffer.dtype is DType.FLOAT32:
        return make("load", offset, real=True, data=buffer)
    return make("load", offset, data=buffer, low=buffer.dtype.min, high=buffer.dtype.max)


def linear(terms: Iterable[tuple[Expr, int]], offset: int = 0) -> Expr:
    factors: dict[Expr, int] = {}
    for term, factor in terms:
        inner, constant = _terms(term)
        offset += constant * factor
        for x, k in inner.items():
            factors[x] = factors.get(x, 0) + k * factor
    factors = {x: k for x, k in factors.items() if k}
    if not factors:
        return literal(offset)
    if not offset and list(factors.values()) == [1]:
        return next(iter(factors))
    ends = [sorted((x.low * k, x.high * k)) for x, k in factors.items()]
    low, high = (offset + sum(side) for side in zip(*ends, strict=True))
    return make("linear", *factors, data=(*factors.values(), offset), low=low, high=high)


def maximum(first: Value, second: Value) -> Expr:
    """The second, if either is NaN."""
    x, y = _alike(first, second)
    if x.low >= y.high or y.low >= x.high:
        return x if x.low >= y.high else y
    return make("max", x, y, low=max(x.low, y.low), high=max(x.high, y.high))


def minimum(first: Value, second: Value) -> Expr:
    x, y = _alike(first, second)
    if x.high <= y.low or y.high <= x.low:
        return x if x.high <= y.low else y
    return make("min", x, y, low=min(x.low, y.low), high=min(x.high, y.high))


def clamp(x: Expr, low: Value, high: Value) -> Expr:
    """NaN becomes `low`."""
    return minimum(maximum(x, low), high)


def equal(x: Value, y: Value) -> Expr:
    return _comparison("equal", *_alike(x, y), always=False, never=False)


def select(condition: Expr, yes: Value, no: Value) -> Expr:
    """Both sides are computed, so both must read within their buffers."""
    x, y = _alike(yes, no)
    if condition.op == "literal":
        return x if condition.data else y
    return make("select", condition, x, y, low=min(x.low, y.low), high=max(x.high, y.high))


def as_real(x: Expr) -> Expr:
    if x.real:
        return x
    return literal(float(x.data)) if x.op == "literal" else make("to_real", x, real=True)


def as_integer(whole: Expr, low: int, high: int) -> Expr:
    """A real that is whole, saturated."""
    high = min(high, 2**31 - 128)  # The largest float32 that int32 holds.
    return make("to_integer", clamp(whole, low, high), real=False, low=low, high=high)


def fold(op: str, extent: int, term: Callable[[Expr], Expr], count: Expr | None = None) -> Expr:
    """The "add", "max" or "min" of term(0), term(1) and so on, in that order.

    If a `count` of terms is computed, the extent serves only to estimate the cost.
    """
    if count is None and extent == 1:
        return term(literal(0))
    i = index(extent) if count is None else _variable(extent, count.high - 1)
    return make(f"fold_{op}", literal(extent) if count is None else count, term(i), data=i)


def start_of(fold: Expr) -> Expr:
    """What a fold's accumulator begins as."""
    least, most = (-math.inf, math.inf) if fold.real else (DType.INT32.min, DType.INT32.max)
    start = {"fold_add": 0, "fold_max": least, "fold_min": most}[fold.op]
    return literal(float(start) if fold.real else start)


def flatten(coordinates: Sequence[Expr], shape: Shape) -> Expr:
    """The offset of an element. An axis of size 1 broadcasts."""
    axes = enumerate(zip(coordinates, shape, strict=True))
    return linear((x, math.prod(shape[i + 1 :])) for i, (x, size) in axes if size > 1)


def unflatten(offset: Expr, shape: Shape) -> list[Expr]:
    rows = [offset // math.prod(shape[i + 1 :]) for i in range(len(shape))]
    return [row - rows[i - 1] * shape[i] if i else row for i, row in enumerate(rows)]


def subexpressions(roots: Iterable[Expr]) -> Iterator[Expr]:
    seen, waiting = set(), list(roots)
    while waiting:
        if (x := waiting.pop()) not in seen:
            seen.add(x)
            waiting += x.args
            yield x


def _alike(first: Value, second: Value) -> tuple[Expr, Expr]:
    x, y = literal(first), literal(second)
    return (as_real(x), as_real(y)) if x.real or y.real else (x, y)


def _terms(x: Expr) -> tuple[dict[Expr, int], int]:
    if x.op == "linear":
        return dict(zip(x.args, x.data, strict=False)), x.data[-1]
    return ({}, x.data) if x.op == "literal" else ({x: 1}, 0)


def _quotient(x: Expr, divisor: int) -> Expr:
    low, high = max(x.low, 0) // divisor, min(x.high, DType.INT32.max) // divisor
    if low == high:
        return literal(int(low))
    return make("quotient", x, literal(divisor), low=low, high=high)


def _comparison(op: str, x: Expr, y: Expr, always: bool, never: bool) -> Expr:
    if always or never:
        return literal(int(always))
    return make(op, x, y, real=False, low=0, high=1)
