"""Lowering for sums of squares at 32 bits, which square a signal's dynamic range.

Such a tensor is never negative, and never stores more than 2³⁰. A table reads it through its
exponent and mantissa, and so keeps the same relative precision over all of that range.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tosaic import tosa
from tosaic.ir import DType, Node, Quant, TensorType
from tosaic.ops.lowering import convert, int32_scalar, rescale

MOST = 1 << 30
_MANTISSA_BITS = 11
"""With 5 bits of exponent, they fill a table's 16-bit index."""


def is_wide(x: Node | TensorType) -> bool:
    return x.dtype is DType.INT32


def add(x: Node, y: Node, out: TensorType) -> Node:
    """Each term saturates at half of the range."""
    terms = (clamp(convert(term, out), high=MOST // 2) for term in (x, y))
    return tosa.Elementwise("ADD")(*terms).typed(out)


def clamp(x: Node, low: int = 0, high: int = MOST) -> Node:
    y = _with("MAXIMUM", x, low) if low > 0 else x
    return (_with("MINIMUM", y, high) if high < MOST else y).typed(x.type)


def convolve(
    apply: Callable[[Node, TensorType, bool], Node], gain: float, x: Node, out: TensorType
) -> Node:
    """A convolution takes 16 bits, so it is applied to each half of `x`.

    `apply` lowers it, with or without its bias. `gain` is the largest sum of a row of weights.
    """
    high = rescale(x, [2**-16], TensorType((), DType.INT16, Quant(x.type.scale * 2**16)))
    rest = tosa.Elementwise("SUB")(x, _times(_integers(high), 1 << 16))
    low = rescale(rest, [1], TensorType((), DType.INT16, Quant(x.type.scale)))
    # A RESCALE may not overflow, so the large part is scaled up only after it has saturated.
    shift = max(math.ceil(math.log2(gain * x.type.scale / out.scale)), 0)
    coarse = TensorType(out.shape, DType.INT32, Quant(out.scale * 2**shift))
    large = _times(clamp(apply(high, coarse, False), high=MOST - 1 >> shift), 1 << shift)
    return clamp(tosa.Elementwise("ADD")(large, apply(low, out, True)), high=MOST - 1).typed(out)


def logarithmic_index(x: Node) -> Node:
    """The exponent and the mantissa of x + 1, side by side in 16 bits, as in a float."""
    positive = _with("ADD", _with("MAXIMUM", x, 0), 1)
    shift = _with("SUB", tosa.Elementwise("CLZ")(positive), 1)
    normalised = tosa.Elementwise("LOGICAL_LEFT_SHIFT")(positive, shift)
    mantissa = tosa.ArithmeticRightShift(True)(normalised, int32_scalar(x, 30 - _MANTISSA_BITS))
    # The exponent is 30 − shift. The mantissa's leading one adds 1, and the index begins at −16.
    exponent = _times(_with("SUB", shift, 30 - 1 - 16), 1 << _MANTISSA_BITS)
    return rescale(tosa.Elementwise("SUB")(mantissa, exponent), [1], TensorType((), DType.INT16))


def stored_at(index: Tensor) -> Tensor:
    """The inverse of `logarithmic_index`."""
    octaves = (index.double() - DType.INT16.min) / 2**_MANTISSA_BITS
    return torch.sub(octaves.floor().exp2() * (1 + octaves.frac()), 1)


def _integers(x: Node) -> Node:
    return rescale(x, [1], TensorType((), DType.INT32))


def _with(opcode: str, x: Node, value: int) -> Node:
    return tosa.Elementwise(opcode)(x, int32_scalar(x, value))


def _times(x: Node, value: int) -> Node:
    return x if value == 1 else tosa.Mul()(x, int32_scalar(x, value))
