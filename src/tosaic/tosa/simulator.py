"""Runs a TOSA graph on values as a device stores them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tosaic.ir import DType, Graph, Node, evaluate
from tosaic.tosa.elementwise_ops import Cast
from tosaic.tosa.op import out_of_range

_EXACT_IN_FLOAT = 1 << 24


def simulate(graph: Graph, stored: Sequence[Tensor]) -> list[Tensor]:
    # TOSA has no unsigned types: a uint8 port is an int8 tensor of the same bits.
    ports = zip(stored, graph.inputs, strict=True)
    with torch.no_grad():
        inputs = [x.to(node.dtype.storage).reshape(node.shape) for x, node in ports]
        return evaluate(graph, inputs, _check_exact)


def _check_exact(node: Node, value: Tensor) -> Tensor:
    """The float profile carries a model's integers as float32."""
    converts = isinstance(node.op, Cast) and DType.INT32 in (node.dtype, node.inputs[0].dtype)
    if converts and value.double().abs().max() >= _EXACT_IN_FLOAT:
        raise out_of_range("float32, in which this target carries them exactly up to 2²⁴")
    return value
