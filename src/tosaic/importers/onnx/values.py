"""ONNX's values, in the graph's terms."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from onnx import TensorProto, TypeProto, helper

from tosaic import ops
from tosaic.importers.building import folded, no_equivalent, not_constant
from tosaic.importers.torch.values import as_node, kind_of
from tosaic.ir import Const, DType, Node, Quant, Shape

_TYPES: dict[int, torch.dtype] = {
    TensorProto.BOOL: torch.bool,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.UINT8: torch.uint8,
    TensorProto.UINT16: torch.uint16,
}


def type_name(dtype: int) -> str:
    known = dtype in TensorProto.DataType.values()
    return TensorProto.DataType.Name(dtype).lower() if known else f"type {dtype}"


def torch_dtype(dtype: int) -> torch.dtype:
    """Of a tensor that varies. Constants may have other types too, such as int4."""
    if dtype not in _TYPES:
        raise no_equivalent(f"tensors of {type_name(dtype)}")
    return _TYPES[dtype]


def kind(dtype: int) -> DType:
    return kind_of(torch_dtype(dtype))


@dataclass(frozen=True, eq=False)
class Value:
    content: Node | NDArray[Any]
    """A constant is an array, unless it is a weight that has a given scale."""
    dtype: int
    quant: Quant | None = None
    """For the integers of QuantizeLinear: `content` holds the reals that they stand for."""

    @staticmethod
    def of(array: NDArray[Any]) -> "Value":
        return Value(array, helper.np_dtype_to_tensor_dtype(array.dtype))

    @staticmethod
    def made_from(y: Node, sources: Sequence["Value"]) -> "Value":
        """`y` holds elements of `sources`, so it has their type, and is constant if they are."""
        return Value(folded(y) if all(x.is_constant for x in sources) else y, sources[0].dtype)

    @property
    def shape(self) -> Shape:
        return self.content.shape

    @property
    def is_constant(self) -> bool:
        return not isinstance(self.content, Node) or self.content.value is not None

    @property
    def has_scale(self) -> bool:
        op = self.content.op if isinstance(self.content, Node) else None
        return isinstance(op, Const) and op.scale is not None

    @property
    def proto(self) -> TypeProto:
        return helper.make_tensor_type_proto(self.dtype, self.shape)

    def array(self, role: str = "operand") -> NDArray[Any]:
        if not isinstance(self.content, Node):
            return self.content
        if (value := self.node.value) is None:
            raise not_constant(role)
        return value.numpy().astype(helper.tensor_dtype_to_np_dtype(self.dtype))

    @cached_property
    def node(self) -> Node:
        if not isinstance(x := self.content, Node):
            name = type_name(self.dtype)
            if not any(word in name for word in ("int", "float", "double", "bool")):
                raise no_equivalent(f"tensors of {name}")
            wide = bool if name == "bool" else np.int64 if "int" in name else np.float32
            with np.errstate(over="ignore"):
                return as_node(torch.from_numpy(np.array(x, wide)))
        if self.quant is None:
            return x
        steps = ops.mul(x, 1 / self.quant.scale)
        return ops.add(ops.Cast(DType.INT32)(steps), self.quant.zero_point)


@dataclass(frozen=True)
class Unknown:
    """The result of a refused operator, when not even its shape can be told."""

    node: Node


Anything = Value | tuple[Value, ...] | Unknown
"""A tuple is one of ONNX's sequences."""
