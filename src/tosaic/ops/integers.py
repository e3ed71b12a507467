"""Arithmetic that only integers have. It is exact, since nothing in it is quantised."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tosaic import tosa
from tosaic.ir import DType, Node, TensorType, constant, unsupported
from tosaic.ops.lowering import Lowering
from tosaic.ops.op import Pointwise
from tosaic.targets.ethos_u import limits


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
        if not limits.is_small_npu(b.target):
            return tosa.Elementwise("INTDIV")(x, y)
        if y.value is None or y.size > 1:
            raise unsupported(
                "Ethos-U55 and U65 can divide integers only by one fixed number",
                "convert with .float() and divide with /, or use an Ethos-U85",
            )

        def number(n: int) -> Node:
            return constant(torch.full(y.shape, n), DType.INT32)

        # (2x − d + 1) / 2d is always nearer to the quotient than to any other integer.
        divisor = int(y.value)
        if divisor == 1:
            return x
        shift = 30 + (2 * divisor - 1).bit_length()
        centred = tosa.Elementwise("SUB")(tosa.Mul()(x, number(2)), number(divisor - 1))
        # Not MUL's own shift: past 31 bits, Vela rounds that twice.
        return tosa.Rescale(DType.INT32, (round(2**shift / (2 * divisor)),), (shift,))(centred)
