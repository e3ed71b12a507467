"""PyTorch's element types and constants, in the graph's terms."""

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from tosaic.errors import InvalidInput
from tosaic.ir import DType, Node, constant, unsupported
from tosaic.ops.composites.values import known

KINDS = (DType.BOOL, DType.INT32, DType.FLOAT32)
"""The semantic element types, in the order in which PyTorch promotes them."""


def kind_of(dtype: torch.dtype) -> DType:
    if dtype.is_complex:
        raise unsupported(
            "TOSA has no complex numbers", "keep the real and imaginary parts as separate tensors"
        )
    if dtype is torch.bool:
        return DType.BOOL
    return DType.FLOAT32 if dtype.is_floating_point else DType.INT32


def check_loaded(name: str, weight: Tensor) -> None:
    if weight.is_meta or is_lazy(weight):
        raise InvalidInput(
            f"{name} has no values: it is {'on the meta device' if weight.is_meta else 'lazy'}",
            "load the model's weights before compiling it",
        )


def as_node(x: Node | Tensor) -> Node:
    if isinstance(x, Node):
        return x
    kind = kind_of(x.dtype)
    node = constant(x, kind)
    if kind is DType.INT32 and not torch.equal(known(node, "integer").to(x.dtype), x):
        raise unsupported("an integer here does not fit 32 bits", "use smaller integers")
    return node
