"""The TOSA 1.0 vocabulary, as far as tosaic emits it. Evaluating it is the simulator."""

from tosaic.tosa.elementwise_ops import (
    ArithmeticRightShift,
    Cast,
    Clamp,
    Elementwise,
    Mul,
    Rescale,
    Table,
)
from tosaic.tosa.movement_ops import (
    Concat,
    Gather,
    Identity,
    Reshape,
    Reverse,
    Scatter,
    Slice,
    Tile,
    Transpose,
)
from tosaic.tosa.op import TosaOp
from tosaic.tosa.reader import deserialize
from tosaic.tosa.simulator import simulate
from tosaic.tosa.tensor_ops import (
    ArgMax,
    Conv2d,
    DepthwiseConv2d,
    Edges,
    MatMul,
    MaxPool2d,
    Pair,
    Reduce,
    Resize,
)
from tosaic.tosa.writer import serialize

__all__ = [
    "ArgMax",
    "ArithmeticRightShift",
    "Cast",
    "Clamp",
    "Concat",
    "Conv2d",
    "DepthwiseConv2d",
    "Edges",
    "Elementwise",
    "Gather",
    "Identity",
    "MatMul",
    "MaxPool2d",
    "Mul",
    "Pair",
    "Reduce",
    "Rescale",
    "Reshape",
    "Resize",
    "Reverse",
    "Scatter",
    "Slice",
    "Table",
    "Tile",
    "TosaOp",
    "Transpose",
    "deserialize",
    "serialize",
    "simulate",
]
