"""The rounding of a model that arrives quantised."""

import math

import torch

from tosaic import ops
from tosaic.ir import DType, Node, Quant, constant, unsupported


def fake_quantize(x: Node, scale: float, zero: int, quant_min: int, quant_max: int) -> Node:
    """The nearest of the values (code − zero) × scale, for codes from quant_min to quant_max."""
    # int16 is often kept symmetric, and its one spare code is not worth a clamp.
    quant_min -= quant_min == DType.INT16.min + 1
    dtype = DType.INT8 if quant_max - quant_min < 256 else DType.INT16
    shift = min(dtype.max - quant_max, 0)  # Unsigned codes are stored as signed ones.
    if quant_min + shift < dtype.min or (dtype is DType.INT16 and zero + shift):
        raise unsupported(
            f"this is quantised to [{quant_min}, {quant_max}] with zero point {zero}, "
            "and TOSA's tensors have 8 bits, or 16 bits with zero point 0",
            "quantise it to int8, or symmetrically to int16",
        )
    rounding = ops.FakeQuant(dtype, Quant(scale, zero + shift))
    if (quant_min + shift, quant_max + shift) != (dtype.min, dtype.max):
        x = ops.Clamp((quant_min - zero) * scale, (quant_max - zero) * scale)(x)
    elif _rounded_already(x, rounding):
        return x
    return rounding(x)


def _rounded_already(x: Node, rounding: ops.FakeQuant) -> bool:
    """Quantisers round again after every view. Without that, the views can be optimised."""
    waiting, seen, rounded = [x], set(), False
    while waiting:
        node = waiting.pop()
        rounded |= node.op == rounding
        if node in seen or node.op == rounding or node.dtype is not DType.FLOAT32:
            continue
        seen.add(node)
        if node.value is not None:
            if not torch.equal(rounding.evaluate(node.value), node.value):
                return False
        elif isinstance(node.op, ops.Constraint) or not ops.preserves_scale(node):
            return False
        waiting += node.inputs
        if isinstance(node.op, ops.Clamp):
            waiting += [constant(n) for n in (node.op.low, node.op.high) if math.isfinite(n)]
    return rounded
