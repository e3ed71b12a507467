"""An operator's operands as LiteRT's kernels read them, which may not be as the file says."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tosaic import ops
from tosaic.importers.building import folded, no_equivalent, require
from tosaic.importers.tflite import tensors
from tosaic.importers.tflite.reader import Operator, Tensor
from tosaic.ir import Node

_BIASED = {
    "CONV_2D": (0, 1, 2),
    "DEPTHWISE_CONV_2D": (0, 1, 2),
    "FULLY_CONNECTED": (0, 1, 2),
    "TRANSPOSE_CONV": (2, 1, 3),
    "SVDF": (4, 2, 3),
}
"""The operands x, weight and bias. Kernels give the bias the scale of the other two's product."""
_HYBRID = frozenset(
    {"CONV_2D", "EMBEDDING_LOOKUP", "FULLY_CONNECTED", "SVDF", "UNIDIRECTIONAL_SEQUENCE_LSTM"}
)
"""These can give floats from 8-bit weights. Old converters labelled such int8 weights as uint8."""
_COPYING = frozenset({
    "AVERAGE_POOL_2D", "BATCH_TO_SPACE_ND", "BROADCAST_TO", "DEPTH_TO_SPACE", "EXPAND_DIMS",
    "GATHER", "GATHER_ND", "MAXIMUM", "MAX_POOL_2D", "MINIMUM", "MIRROR_PAD", "PAD", "PADV2",
    "RESHAPE", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "REVERSE_V2", "SELECT", "SELECT_V2",
    "SLICE", "SPACE_TO_BATCH_ND", "SPACE_TO_DEPTH", "SPLIT", "SPLIT_V", "SQUEEZE", "STRIDED_SLICE",
    "TILE", "TRANSPOSE", "UNPACK",
})  # fmt: skip
"""These work on the stored integers and never rescale, so the result's scale is what counts."""


def as_read(op: Operator, declared: Sequence[Node | None]) -> list[Node | None]:
    """`declared` has each operand on its own tensor's scale."""
    operands = [
        _as_read(op, tensor, x) if tensor and x else None
        for tensor, x in zip(op.inputs, declared, strict=True)
    ]
    if op.name in _BIASED and (bias := _integer_bias(op)):
        operands[_BIASED[op.name][2]] = bias
    return operands


def _as_read(op: Operator, tensor: Tensor, x: Node) -> Node:
    if not tensors.is_quantised(tensor):
        return x
    result, *others = op.outputs
    is_unsigned_weight = tensor.type == "UINT8" and tensor.data is not None
    if op.name in _HYBRID and is_unsigned_weight and result.type == "FLOAT32":
        return tensors.as_constant(replace(tensor, type="INT8", zero_points=np.zeros(1, np.int64)))
    if op.name in _COPYING and tensor.type == result.type and tensors.stored_type(result):
        if not all(_same_scale(y, result) for y in others):
            raise no_equivalent(f"{op.name} with results on different scales")
        if len(tensor.scales) == 1 and not _same_scale(tensor, result):
            return _reinterpreted(x, tensor, result)
    return x


def _quantisation(tensor: Tensor) -> tuple[float, int]:
    return float(tensor.scales[0]), int(tensor.zero_points[:1].sum())


def _same_scale(a: Tensor, b: Tensor) -> bool:
    """Near enough that rescaling would change no integer, even of 16 bits."""
    (scale, zero), (other_scale, other_zero) = map(_quantisation, (a, b))
    return zero == other_zero and math.isclose(scale, other_scale, rel_tol=1e-5)


def _reinterpreted(x: Node, source: Tensor, result: Tensor) -> Node:
    """What the integers of `source` stand for on the scale of `result`."""
    (scale, zero), (new_scale, new_zero) = map(_quantisation, (source, result))
    y = ops.add(ops.mul(x, new_scale / scale), (zero - new_zero) * new_scale)
    return tensors.rounded(y if x.value is None else folded(y), result)


def _integer_bias(op: Operator) -> Node | None:
    x, weight, bias = (op.inputs[i] if i < len(op.inputs) else None for i in _BIASED[op.name])
    if not (x and weight and bias and bias.data is not None and "INT" in bias.type):
        return None
    require(tensors.is_quantised(x) and tensors.is_quantised(weight), "its bias has no scale")
    return tensors.as_constant(bias, x.scales.astype(np.float64) * weight.scales)
