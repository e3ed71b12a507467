"""Arithmetic that only integers have. It is exact, since nothing in it is quantised."""

from dataclasses import dataclass

from torch import Tensor

from tosaic import tosa
from tosaic.ir import DType, Node, TensorType
from tosaic.ops.lowering import Lowering
from tosaic.ops.op import Pointwise


@dataclass(frozen=True)
class Quotient(Pointwise):
    """Rounded down, for a dividend in [0, 2³⁰) and a positive divisor."""

    def evaluate(self, x: Tensor, y: Tensor) -> Tensor:
        return x // y

    def lower(self, b: Lowering, out: TensorType, *inputs: Node) -> Node:
        x, y = b.operands(*inputs)
        if b.floating:
            whole = tosa.Cast(DType.INT32)
            return tosa.Cast(out.dtype)(tosa.Elementwise("INTDIV")(whole(x), whole(y)))
        return tosa.Elementwise("INTDIV")(x, y)
