"""The operators of quantised models, as reals that are rounded where the model rounds them."""

import math
from collections.abc import Sequence

import torch
from onnx import TensorProto

from tosaic import ops
from tosaic.importers.building import axis_of, folded, require, shaped
from tosaic.importers.onnx.operators.layers import convolution
from tosaic.importers.onnx.operators.table import OF_VALUES, builds
from tosaic.importers.onnx.values import Value, torch_dtype
from tosaic.ir import Const, DType, Node, Quant, derived_from, unsupported, with_axis
from tosaic.ops.composites import products
from tosaic.ops.composites.arithmetic import divide
from tosaic.ops.composites.functions import round_half_even
from tosaic.ops.composites.quantized import fake_quantize
from tosaic.ops.composites.values import known, real

_BYTES = (TensorProto.INT8, TensorProto.UINT8)
_WEIGHTS = (*_BYTES, TensorProto.INT4, TensorProto.UINT4)


def _grid(scale: Value, zero: Value | None, dtype: int) -> Quant | None:
    """The one scale and zero point, if a stored type can have them."""
    if not scale.is_constant or not (zero is None or zero.is_constant):
        raise unsupported(
            "the scale and zero point must be constant, but the model finds them as it runs",
            "compile the float model, or quantise it statically, in the QDQ format",
        )
    if any(x is not None and math.prod(x.shape) > 1 for x in (scale, zero)):
        return None
    step, offset = float(scale.array().item()), 0 if zero is None else zero.array().item()
    require(0 < step < math.inf, f"it has the scale {step}")
    centred = (dtype, offset) in ((TensorProto.INT16, 0), (TensorProto.UINT16, 1 << 15))
    return Quant(step, offset) if dtype in _BYTES or centred else None


def _rounded(x: Node, grid: Quant, dtype: int) -> Node:
    limits = torch.iinfo(torch_dtype(dtype))
    return fake_quantize(x, grid.scale, grid.zero_point, limits.min, limits.max)


def _spread(value: Value, x: Node, axis: int, block: int) -> Node:
    """A scale or a zero point, as reals that broadcast against x."""
    node = real(value.node)
    if node.size == 1:
        return shaped(node, ())
    size = x.shape[axis := axis_of(x, axis)]
    if not block:
        return shaped(node, with_axis((1,) * x.rank, axis, size))
    require(block > 0 and node.shape[axis] == -(-size // block), "the blocks do not fit")
    return folded(ops.take(node, axis, [i // block for i in range(size)]))


@OF_VALUES.builds("QuantizeLinear")
def quantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
) -> Value | Node:
    return _quantized(real(x.node), scale, zero, axis, block_size, output_dtype)


def _quantized(
    x: Node, scale: Value, zero: Value | None, axis: int = 1, block: int = 0, dtype: int = 0
) -> Value | Node:
    dtype = zero.dtype if zero else dtype or TensorProto.UINT8
    if (grid := _grid(scale, zero, dtype)) and x.value is None:
        if not x.inputs:
            return Value(_rounded(x, grid, dtype), dtype, grid)
        with derived_from(x):  # The rounding is the last step of the layer before it.
            return Value(_rounded(x, grid, dtype), dtype, grid)
    limits = torch.iinfo(torch_dtype(dtype))
    steps = round_half_even(divide(x, _spread(scale, x, axis, block)))
    codes = ops.add(steps, _spread(zero, x, axis, block)) if zero else steps
    return ops.Cast(DType.INT32)(ops.Clamp(limits.min, limits.max)(codes))


@OF_VALUES.builds("DequantizeLinear")
def dequantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    fixed = x.is_constant and scale.is_constant and (zero is None or zero.is_constant)
    grid = None if fixed else _grid(scale, zero, x.dtype)
    if grid and x.quant and isinstance(x.content, Node):
        if grid == x.quant:
            return x.content
        shift = (x.quant.zero_point - grid.zero_point) * grid.scale
        y = ops.add(ops.mul(x.content, grid.scale / x.quant.scale), shift)
        return _rounded(y, grid, x.dtype)
    codes = real(x.node)
    step = _spread(scale, codes, axis, block_size)
    if grid:  # Integers that the model takes or computes.
        steps = _rounded(ops.sub(codes, grid.zero_point), Quant(1.0, grid.zero_point), x.dtype)
        return _rounded(ops.mul(steps, step), grid, x.dtype)
    y = ops.mul(ops.sub(codes, _spread(zero, codes, axis, block_size)) if zero else codes, step)
    if not fixed or step.value is None:
        return y
    require(step.value.isfinite().all(), "its scale is not finite")
    scales = step.value.abs().expand(y.shape) if x.dtype in _WEIGHTS else None
    return Const(known(folded(y), "weight"), DType.FLOAT32, scales)()


@OF_VALUES.builds("QLinearMatMul")
def quantized_matmul(*operands: Value) -> Value | Node:
    (a, *a_grid), (b, *b_grid), y_grid = operands[:3], operands[3:6], operands[6:]
    product = products.matmul(dequantize(a, *a_grid, axis=-2), dequantize(b, *b_grid, axis=-1))
    return _quantized(product, y_grid[0], y_grid[1], axis=-2)


@OF_VALUES.builds("QLinearConv")
def quantized_convolution(
    *operands: Value,
    auto_pad: str,
    group: int,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
) -> Value | Node | None:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, *biases = operands
    bias = None
    if biases:
        bias = ops.mul(real(biases[0].node), ops.mul(x_scale.node, weight_scale.node))
        bias = (
            folded(bias) if all(t.is_constant for t in (*biases, x_scale, weight_scale)) else bias
        )
    y = convolution(
        dequantize(x, x_scale, x_zero),
        dequantize(weight, weight_scale, weight_zero, axis=0),
        bias,
        auto_pad=auto_pad,
        group=group,
        pads=pads,
        strides=strides,
        dilations=dilations,
    )
    return y and _quantized(y, scale, zero)


@builds("MatMulInteger")
def integer_matmul(
    a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None
) -> Node:
    if a_zero:
        a = ops.sub(a, shaped(a_zero, (-1, 1)) if a_zero.rank == 1 and a.rank > 1 else a_zero)
    return products.matmul(a, ops.sub(b, b_zero) if b_zero else b)
