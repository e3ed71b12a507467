"""Logic on the bits of integers. For booleans it is plain logic."""

from tosaic import ops
from tosaic.ir import DType, Node, constant
from tosaic.ops import Operand
from tosaic.ops.composites import arithmetic
from tosaic.ops.composites.values import as_nodes
from tosaic.ops.integers import Bitwise


def bitwise_and(x: Operand, y: Operand, kind: DType) -> Node:
    """Keeping an integer's lowest bits leaves a remainder, which every target has."""
    if kind is DType.BOOL:
        return ops.minimum(x, y)
    if isinstance(x, Node) and isinstance(y, int) and 0 < y < DType.INT32.max and not y & (y + 1):
        return arithmetic.remainder(x, y + 1, kind, "floor")
    return Bitwise("BITWISE_AND")(*ops.matched(x, y))


def bitwise_or(x: Operand, y: Operand, kind: DType) -> Node:
    if kind is DType.BOOL:
        return ops.maximum(x, y)
    return ops.add(x, ops.sub(y, bitwise_and(x, y, kind)))


def bitwise_xor(x: Operand, y: Operand, kind: DType) -> Node:
    if kind is DType.BOOL:
        return arithmetic.differ(x, y)
    both = bitwise_and(x, y, kind)
    return ops.add(ops.sub(x, both), ops.sub(y, both))


def shifted(x: Operand, count: Operand, left: bool) -> Node:
    """As in PyTorch, a negative count shifts every bit out."""
    x, count = as_nodes(x, count, DType.INT32)
    if count.value is not None and 0 <= count.value.min() <= count.value.max() <= 30:
        factor = constant(1 << count.value, DType.INT32)
        return ops.mul(x, factor) if left else arithmetic.quotient(x, factor, DType.INT32, "floor")
    negative = ops.cast(ops.greater(0, count), DType.INT32)
    if not left:
        places = ops.maximum(ops.minimum(count, 31), ops.mul(negative, 31))
        return shifted_right(x, places)
    # As products, so that a result which does not fit is refused like any other.
    places = ops.maximum(ops.minimum(count, 32), 0)
    first = ops.minimum(places, 30)
    for part in (first, ops.sub(places, first)):
        x = ops.mul(x, Bitwise("LOGICAL_LEFT_SHIFT")(*ops.matched(ops.sub(1, negative), part)))
    return x


def shifted_right(x: Node, places: Node) -> Node:
    """By a shift that rounds to nearest, as Vela's for Ethos-U55 does whatever it is asked.

    Half a step is taken off first, and a negative number goes as its complement, to leave room.
    """
    fill = ops.minimum(ops.maximum(x, -1), 0)
    half = Bitwise("LOGICAL_LEFT_SHIFT")(ops.minimum(places, 1), ops.maximum(ops.sub(places, 1), 0))
    operands = ops.matched(ops.sub(ops.maximum(x, ops.sub(-1, x)), half), places)
    sign = ops.add(1, ops.mul(fill, 2))
    return ops.add(ops.mul(Bitwise("ARITHMETIC_RIGHT_SHIFT")(*operands), sign), fill)
