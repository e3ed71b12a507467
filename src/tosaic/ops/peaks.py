"""Dividing by a peak, and its logarithm, at any level of signal.

On an integer target both take the stored peak plus one, so one undoes exactly what the other did.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tosaic import tosa
from tosaic.ir import DType, Node, Quant, TensorType, constant
from tosaic.ops import wide_range
from tosaic.ops.lowering import Lowering, convert, rescale, scaled
from tosaic.ops.op import SemanticOp

_SILENCE = 1e-9
"""A smaller peak counts as this one, which keeps the logarithm's range short."""
_KNOTS = torch.arange(-32768, 32769, 128)


@dataclass(frozen=True)
class OverPeak(SemanticOp):
    """x / peak, where the peak is about the largest magnitude of the elements that share it."""

    def infer(self, x: TensorType, peak: TensorType) -> TensorType:
        return x

    def evaluate(self, x: Tensor, peak: Tensor) -> Tensor:
        return x / peak.clamp(min=_SILENCE)

    def lower(self, b: Lowering, out: TensorType, x: Node, peak: Node) -> Node:
        def number(value: int) -> Node:
            return constant(torch.full((1,) * x.rank, value), DType.INT32)

        add, subtract = tosa.Elementwise("ADD"), tosa.Elementwise("SUB")
        shift_left = tosa.Elementwise("LOGICAL_LEFT_SHIFT")
        divisor = add(b.widen(peak, peak.type.scale), number(1))
        shift = subtract(tosa.Elementwise("CLZ")(divisor), number(15))
        mantissa = shift_left(divisor, shift)  # From 2¹⁶ to 2¹⁷.
        index = rescale(subtract(mantissa, number(3 << 15)), [1], TensorType((), DType.INT16))
        inverses = (2**30 / (_KNOTS.double() + (3 << 15))).round()
        inverse = _looked_up(index, inverses, Quant(1.0))
        # 2³⁰ / divisor, of which the product keeps the top half.
        factor = shift_left(b.widen(inverse, 1), shift)
        ratio = tosa.Mul(15)(b.widen(x, x.type.scale), factor)
        return convert(scaled(ratio, x.type.scale / peak.type.scale / 2**15), out)


@dataclass(frozen=True)
class LogPeak(SemanticOp):
    """The logarithm of what `OverPeak` divides by."""

    def infer(self, peak: TensorType) -> TensorType:
        return peak

    def evaluate(self, peak: Tensor) -> Tensor:
        return peak.clamp(min=_SILENCE).log()

    def lower(self, b: Lowering, out: TensorType, peak: Node) -> Node:
        logarithms = ((wide_range.stored_at(_KNOTS) + 1) * peak.type.scale).log()
        step = logarithms.abs().max().item() / DType.INT16.max
        index = wide_range.logarithmic_index(b.widen(peak, peak.type.scale))
        return convert(_looked_up(index, (logarithms / step).round(), Quant(step)), out)


def _looked_up(index: Node, entries: Tensor, quant: Quant) -> Node:
    interpolated = tosa.Table()(index, constant(entries, DType.INT16))
    return rescale(interpolated, [2**-7], TensorType((), DType.INT16, quant))
