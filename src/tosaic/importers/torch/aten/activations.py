"""Activation functions."""

from tosaic.importers.torch.table import builds, define
from tosaic.importers.torch.training import warn_if_training
from tosaic.ir import Node
from tosaic.ops import Clamp, greater, sub, where
from tosaic.ops.composites import activations
from tosaic.ops.composites.arithmetic import clamp
from tosaic.ops.composites.functions import absolute
from tosaic.ops.composites.values import reshaped


@builds("prelu")
def prelu(x: Node, weight: Node) -> Node:
    shape = (weight.size, *(1,) * (x.rank - 2)) if weight.size > 1 else ()
    return activations.leaky_relu(x, reshaped(weight, shape))


@builds("rrelu")
def rrelu(x: Node, lower: float, upper: float, training: bool) -> Node:
    warn_if_training(training)
    return activations.leaky_relu(x, (lower + upper) / 2)


define({
    "relu": lambda x: clamp(x, 0),
    "relu6": lambda x: clamp(x, 0, 6),
    "hardtanh": lambda x, min_val, max_val: clamp(x, min_val, max_val),
    "leaky_relu": activations.leaky_relu,
    "gelu": activations.gelu,
    "silu": activations.silu,
    "hardsigmoid": activations.hardsigmoid,
    "hardswish": activations.hardswish,
    "mish": activations.mish,
    "elu": activations.elu,
    "celu": activations.celu,
    "softplus": activations.softplus,
    "log_sigmoid log_sigmoid_forward": lambda x: activations.softplus(x, beta=-1),
    "glu": lambda x, dim: activations.glu(x, dim),
    "softshrink": lambda x, lambd: sub(x, Clamp(-lambd, lambd)(x)),
    "hardshrink": lambda x, lambd: where(greater(absolute(x), lambd), x, 0),
    "threshold": lambda x, threshold, value: where(greater(x, threshold), x, value),
})  # fmt: skip
