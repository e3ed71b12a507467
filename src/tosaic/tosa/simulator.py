"""Runs a TOSA graph on values as a device stores them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tosaic.ir import Graph, evaluate


def simulate(graph: Graph, stored: Sequence[Tensor]) -> list[Tensor]:
    # TOSA has no unsigned types: a uint8 port is an int8 tensor of the same bits.
    ports = zip(stored, graph.inputs, strict=True)
    with torch.no_grad():
        return evaluate(graph, [x.to(node.dtype.storage).reshape(node.shape) for x, node in ports])
