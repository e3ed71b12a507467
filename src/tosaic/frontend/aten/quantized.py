"""PT2E's quantise and dequantise nodes. Those on weights are constant, and fold."""

import torch

from tosaic import ops
from tosaic.frontend.table import builds
from tosaic.frontend.values import known
from tosaic.ir import DType, Node, Quant

_STORED = {
    torch.int8: (DType.INT8, 0),
    torch.uint8: (DType.INT8, -128),
    torch.int16: (DType.INT16, 0),
}
"""The type that holds each of PyTorch's on the device, and what that adds to the zero point."""


def _number(x: Node | float, role: str) -> float:
    return known(x, role).item() if isinstance(x, Node) else x


@builds("quantized_decomposed::quantize_per_tensor")
def quantize(
    x: Node,
    scale: Node | float,
    zero_point: Node | int,
    quant_min: int,
    quant_max: int,
    dtype: torch.dtype,
) -> Node | None:
    if dtype not in _STORED:
        return None
    stored, shift = _STORED[dtype]
    step, zero = _number(scale, "scale"), int(_number(zero_point, "zero point"))
    if (quant_min + shift, quant_max + shift) != (stored.min, stored.max):
        x = ops.Clamp((quant_min - zero) * step, (quant_max - zero) * step)(x)
    pinned = ops.Pin(stored, Quant(step, zero + shift))(x)
    return ops.Cast(DType.INT32)(ops.add(ops.mul(pinned, 1 / step), zero))


@builds("quantized_decomposed::dequantize_per_tensor")
def dequantize(x: Node, scale: Node | float, zero_point: Node | int, **_: object) -> Node:
    """After `quantize` on the same grid, this is the pinned value itself."""
    step, zero = _number(scale, "scale"), int(_number(zero_point, "zero point"))
    source, trail = x, []
    while source.inputs and isinstance(source.op, ops.Cast | ops.Add | ops.Mul) and len(trail) < 4:
        trail.append(type(source.op))
        source = source.inputs[0]
    if trail == [ops.Cast, ops.Cast, ops.Add, ops.Mul] and isinstance(source.op, ops.Pin):
        grid = source.op.quant
        if grid and grid.scale == step and grid.zero_point in (zero, zero - 128):
            return source
    return ops.mul(ops.sub(x, zero), step)
