"""Products of two tensors that both vary."""

import math
from dataclasses import dataclass

from torch import Tensor

from tosaic import tosa
from tosaic.ir import DType, Node, Quant, TensorType, broadcast
from tosaic.ops.arithmetic import Mul, matched
from tosaic.ops.linear_maps import linear
from tosaic.ops.lowering import Lowering, at_16_bits, convert, joined, reshaped, scaled, sliced
from tosaic.ops.movement import expand, move_axis, reshape
from tosaic.ops.op import SemanticOp
from tosaic.ops.reduction import Sum
from tosaic.targets.ethos_u import limits

_PRODUCTS_AT_ONCE = 1 << 15
"""Where products are written out before they are summed, this bounds the memory that they take."""


@dataclass(frozen=True)
class MatMul(SemanticOp):
    """x[B, M, K] times y[B, K, N], times a positive gain."""

    gain: float = 1
    transposed: bool = False
    """Whether y is given as [B, N, K], which is how an NPU reads it."""

    def infer(self, x: TensorType, y: TensorType) -> TensorType:
        return x.shaped((*x.shape[:2], y.shape[1 if self.transposed else 2]))

    def evaluate(self, x: Tensor, y: Tensor) -> Tensor:
        product = x @ (y.mT if self.transposed else y)
        return product if self.gain == 1 else product * self.gain

    def lower(self, b: Lowering, out: TensorType, *inputs: Node) -> Node:
        x, y = b.operands(*inputs)
        if x.dtype is not y.dtype:
            x, y = at_16_bits(x), at_16_bits(y)
        if self.transposed:
            if not limits.multiplies_matrices(b.target, x.dtype.bits):
                return self._by_elements(b, out, x, y)
            # At rank 4, Vela cancels this against the transpose that it puts in itself.
            y = tosa.Transpose((0, 1, 3, 2))(reshaped(y, (1, *y.shape)))
            y = reshaped(y, y.shape[1:])
        product = tosa.MatMul(x.type.zero_point, y.type.zero_point)(x, y)
        return convert(scaled(product, x.type.scale * y.type.scale * self.gain), out)

    def _by_elements(self, b: Lowering, out: TensorType, x: Node, y: Node) -> Node:
        """Rounds each product to 16 bits of the largest possible one, and sums by convolution."""
        (batch, rows, depth), columns = x.shape, y.shape[1]
        largest = math.prod((t.dtype.max + 1) * t.scale for t in (x.type, y.type))
        products = TensorType((1, 1, columns, depth), DType.INT16, Quant(largest / 32767))
        x, y = (reshaped(operand, (1, *operand.shape)) for operand in (x, y))
        results = []
        for n in range(batch):
            matrix, others = sliced(x, 1, n, n + 1), sliced(y, 1, n, n + 1)
            for top in range(0, rows, step := max(_PRODUCTS_AT_ONCE // products.size, 1)):
                # The NPU broadcasts only one operand, so each row is an operation of its own.
                band = (sliced(matrix, 2, i, i + 1) for i in range(top, min(top + step, rows)))
                terms = joined([Mul().lower(b, products, others, row) for row in band], 1)
                results.append(Sum((3,), self.gain).lower(b, out, terms))
        return reshaped(joined(results, 1), out.shape)


def matmul(x: Node, y: Node) -> Node:
    """PyTorch's product, for operands of rank 2 or more whose batch axes broadcast."""
    x, y = matched(x, y)
    batch = broadcast(x.shape[:-2], y.shape[:-2])
    shape = (*batch, x.shape[-2], y.shape[-1])
    if y.value is not None and math.prod(y.shape[:-2]) == 1:
        return linear(x, y.value.reshape(y.shape[-2:]).T.contiguous())
    if x.value is not None and math.prod(x.shape[:-2]) == 1:
        return move_axis(linear(move_axis(y, -2, -1), x.value.reshape(x.shape[-2:])), -1, -2)
    # Trailing batch axes that y lacks, as with grouped heads, are just more rows of x.
    shared = max((i + 1 for i in range(len(batch)) if y.shape[i] > 1), default=0)
    count = math.prod(batch[:shared])
    x = reshape(expand(x, (*batch, *x.shape[-2:])), (count, -1, x.shape[-1]))
    y = reshape(expand(y, (*batch[:shared], *y.shape[shared:])), (count, *y.shape[-2:]))
    return reshape(MatMul()(x, y), shape)
