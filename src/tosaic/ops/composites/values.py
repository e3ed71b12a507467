"""Conversions between element types, and operands that must be constant."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tosaic import ops
from tosaic.ir import Const, DType, Node, constant, unsupported
from tosaic.ops import Operand


def known(x: Node, role: str) -> Tensor:
    """The value of an operand that must be constant."""
    if x.value is None:
        raise unsupported(
            f"the {role} of this operator must be constant, but depends on the model's input",
            f"make the {role} a parameter or a buffer, or do this step outside the model",
        )
    return x.value


def converted(x: Node, kind: DType) -> Node:
    """A conversion that rounds reals towards zero, and keeps a constant constant."""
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


def as_nodes(x: Operand, y: Operand, kind: DType) -> list[Node]:
    return [converted(t, kind) if isinstance(t, Node) else constant(t, kind) for t in (x, y)]


def as_real(x: Operand) -> Node:
    return real(x) if isinstance(x, Node) else constant(x)


def as_boolean(x: Operand) -> Node:
    return ops.cast(x, DType.BOOL) if isinstance(x, Node) else constant(bool(x), DType.BOOL)


def is_number(x: Node, number: float) -> bool:
    """Whether `x` is a constant that holds nothing else."""
    x = x.inputs[0] if isinstance(x.op, ops.Reshape) else x
    return x.value is not None and bool((x.value == torch.tensor(number)).all())
