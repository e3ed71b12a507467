"""What a choice of widths costs: a roofline, which only has to weigh choices against each other."""

import math

from tosaic.ir import Node
from tosaic.ops import Clamp, Constraint, Conv, Gather, MatMul, Reshape, Table, Take
from tosaic.quantize import CostModel, Width
from tosaic.targets.ethos_u import limits
from tosaic.targets.ethos_u.system import EthosU

_START = 150
_CHANNEL_BYTES = 10
"""Vela stores each output channel's bias and scale in these."""
_WIDE_TABLE = 2048
"""The bytes of a 16-bit table, which is loaded each time that it is used."""


class NpuCostModel(CostModel):
    has_int16 = compresses_weights = True
    weight_bits = 6.5

    def __init__(self, npu: EthosU) -> None:
        self._npu = npu

    def cycles(self, node: Node, width: Width, weight_bits: float) -> float:
        op, npu = node.op, self._npu
        free = isinstance(op, Reshape | Clamp | Constraint) or (
            isinstance(op, Take) and op.is_slice
        )
        if free or not node.inputs:
            return 0.0
        operands = [x for x in node.inputs if x.value is None]
        reads = max(map(width, operands), default=1)
        widest, lanes = max(reads, width(node)), npu.macs / 64
        touched = [node] if isinstance(op, Gather | Take) else [node, *operands]
        memory = sum(x.size * width(x) for x in touched) / npu.cache_bytes_per_cycle
        work = max(x.size for x in touched) * widest / lanes
        if isinstance(op, Conv):
            outputs, rows, taps, inputs = op.weight.shape
            depth = 8 if op.depthwise else _up(inputs, 8)
            products = node.size / outputs * _up(outputs, 8) * rows * taps * depth
            decoding = op.weight.numel() * (reads**2 / 11 if npu.family == "u85" else reads / 8)
            work = max(products * reads / npu.macs, node.size * width(node) / (2 * lanes), decoding)
        elif isinstance(op, MatMul):
            products = node.size * node.inputs[0].shape[-1]
            native = limits.multiplies_matrices(npu, 8 * reads)
            work = products * (2 * reads**2 / npu.macs if native else 4 / lanes)
        elif isinstance(op, Table) and widest == 1:
            work = memory = 0  # It runs within the operator before it.
        fetch = 0 if isinstance(op, Gather) else self.constant_bytes(node, width, weight_bits)
        return _START + math.hypot(max(work, memory), fetch / npu.stream_rate(2048))

    def addition_cycles(self, node: Node) -> float:
        """The cycles to add two 16-bit tensors of a node's size."""
        return _START + node.size * 128 / self._npu.macs

    def constant_bytes(self, node: Node, width: Width, weight_bits: float) -> float:
        if isinstance(node.op, Conv):
            return node.op.weight.numel() * weight_bits / 8 + _CHANNEL_BYTES * len(node.op.weight)
        if isinstance(node.op, Table):
            return 256 if width(node) == width(node.inputs[0]) == 1 else _WIDE_TABLE
        return sum(x.size * width(node) for x in node.inputs if x.value is not None)


def _up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
