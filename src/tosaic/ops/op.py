"""The kinds of semantic operator. Passes and the quantiser know these, not each operator."""

from dataclasses import dataclass
from typing import Any, ClassVar

from tosaic.ir import (
    DType,
    Node,
    Op,
    Precision,
    TensorType,
    broadcast,
    current_precision,
    high_precision,
)
from tosaic.ops.lowering import Lowering


class SemanticOp(Op):
    """An operator on real numbers, integers (INT32) or booleans (BOOL)."""

    preserves_scale: ClassVar[bool] = False
    """Whether the result only selects among the real operands' values, and so keeps their scale."""

    def __call__(self, *inputs: Node) -> Node:
        rounds = not self.preserves_scale  # What only selects values loses no precision.
        with high_precision(current_precision() is Precision.HIGH and rounds):
            return super().__call__(*inputs)

    def lower(self, b: Lowering, out: TensorType, *inputs: Any, **_: Any) -> Node:
        """TOSA nodes that give `out`, from each operand's Node. Constants arrive still real."""
        raise NotImplementedError


class Pointwise(SemanticOp):
    """Works element by element, on operands of equal rank that broadcast. Any layout suits it."""

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(broadcast(*(x.shape for x in inputs)), self.result_dtype(*inputs))

    def result_dtype(self, *inputs: TensorType) -> DType:
        return inputs[-1].dtype


@dataclass(frozen=True)
class AlongAxis(SemanticOp):
    """Works along one axis and keeps the rank. The other axes may be in any order."""

    axis: int


def preserves_scale(node: Node) -> bool:
    return isinstance(node.op, SemanticOp) and node.op.preserves_scale
