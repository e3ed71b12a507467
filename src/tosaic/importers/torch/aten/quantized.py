"""PT2E's quantise and dequantise nodes. Those on weights are constant, and fold."""

import math

import torch
import torch.ao.quantization.fx._decomposed  # Defines the operators that a .pt2 file may name.
from torch.export import ExportedProgram

from tosaic import ops
from tosaic.importers.torch.table import builds
from tosaic.ir import DType, Node, Quant, constant, unsupported
from tosaic.ops.composites.values import known


def rounds_to_16_bits(exported: ExportedProgram) -> bool:
    """Whether most activations arrive as int16, which then suits those that have no type yet."""
    quantize = torch.ops.quantized_decomposed.quantize_per_tensor.default
    dtypes = [x.args[-1] for x in exported.graph.find_nodes(op="call_function", target=quantize)]
    return 2 * dtypes.count(torch.int16) > len(dtypes)


def _number(x: Node | float, role: str) -> float:
    return known(x, role).item() if isinstance(x, Node) else x


@builds("fake_quantize_per_tensor_affine")
def fake_quantize(
    x: Node, scale: Node | float, zero_point: Node | int, quant_min: int, quant_max: int
) -> Node:
    step, zero = _number(scale, "scale"), int(_number(zero_point, "zero point"))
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
    pin = ops.FakeQuant(dtype, Quant(step, zero + shift))
    if (quant_min + shift, quant_max + shift) != (dtype.min, dtype.max):
        x = ops.Clamp((quant_min - zero) * step, (quant_max - zero) * step)(x)
    elif _rounded_already(x, pin):
        return x
    return pin(x)


def _rounded_already(x: Node, pin: ops.FakeQuant) -> bool:
    """Quantisers round again after every view. Without those pins, the views can be optimised."""
    waiting, seen, rounded = [x], set(), False
    while waiting:
        node = waiting.pop()
        rounded |= node.op == pin
        if node in seen or node.op == pin or node.dtype is not DType.FLOAT32:
            continue
        seen.add(node)
        if node.value is not None:
            if not torch.equal(pin.evaluate(node.value), node.value):
                return False
        elif isinstance(node.op, ops.Constraint) or not ops.preserves_scale(node):
            return False
        waiting += node.inputs
        if isinstance(node.op, ops.Clamp):
            waiting += [constant(n) for n in (node.op.low, node.op.high) if math.isfinite(n)]
    return rounded


@builds("quantized_decomposed::quantize_per_tensor")
def quantize(
    x: Node, scale: Node | float, zero_point: Node | int, quant_min: int, quant_max: int
) -> Node:
    step, zero = _number(scale, "scale"), _number(zero_point, "zero point")
    rounded = fake_quantize(x, scale, zero_point, quant_min, quant_max)
    return ops.Cast(DType.INT32)(ops.add(ops.mul(rounded, 1 / step), zero))


@builds("quantized_decomposed::dequantize_per_tensor")
def dequantize(x: Node, scale: Node | float, zero_point: Node | int, **_: object) -> Node:
    """After `quantize` on the same grid, this is the rounded value itself."""
    step, zero = _number(scale, "scale"), _number(zero_point, "zero point")
    match x:
        case Node(ops.Cast(), (Node(ops.Cast(), (Node(ops.Add(), (steps, offset)),)),)):
            if _holds(offset, zero) and steps.op == ops.Mul() and _holds(steps.inputs[1], 1 / step):
                return steps.inputs[0]
    return ops.mul(ops.sub(x, zero), step)


def _holds(x: Node, number: float) -> bool:
    x = x.inputs[0] if isinstance(x.op, ops.Reshape) else x
    return x.value is not None and bool((x.value == torch.tensor(number)).all())
