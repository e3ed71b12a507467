"""PyTorch's element types and constants, in the graph's terms."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from tosaic import ops
from tosaic.errors import InvalidInput
from tosaic.ir import Const, DType, Node, constant, unsupported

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


def known(x: Node, role: str) -> Tensor:
    """The value of an operand that must be constant."""
    if x.value is None:
        raise unsupported(
            f"the {role} of this operator must be constant, but depends on the model's input",
            f"make the {role} a parameter or a buffer, or do this step outside the model",
        )
    return x.value


def converted(x: Node, kind: DType) -> Node:
    """PyTorch's conversion, which rounds reals towards zero."""
    if x.dtype is kind:
        return x
    if x.value is not None:
        return constant(x.value, kind)
    if (x.dtype, kind) == (DType.FLOAT32, DType.INT32):
        x = truncated(x)
    return ops.cast(x, kind)


def reshaped(x: Node, shape: Sequence[int]) -> Node:
    """Unlike `ops.reshape`, keeps a constant constant, so that it can still serve as a weight."""
    if not isinstance(op := x.op, Const):
        return ops.reshape(x, shape)
    return Const(
        op.value.reshape(shape), op.dtype, None if op.scale is None else op.scale.reshape(shape)
    )()


def real(x: Node) -> Node:
    return converted(x, DType.FLOAT32)


def truncated(x: Node) -> Node:
    if isinstance(x.op, ops.Function) and x.op.opcode in ("FLOOR", "CEIL"):
        return x
    floor, ceiling = ops.Function("FLOOR"), ops.Function("CEIL")
    return ops.add(floor(ops.Clamp(low=0.0)(x)), ceiling(ops.Clamp(high=0.0)(x)))
