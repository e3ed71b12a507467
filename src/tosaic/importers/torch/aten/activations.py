"""Activation functions. All but PReLU and GLU are one clamp or one table on an integer target."""

import math

from tosaic import ops
from tosaic.importers.torch.aten.arithmetic import clamp, times
from tosaic.importers.torch.aten.functions import absolute, erf, exp, expm1, log1p, sigmoid, tanh
from tosaic.importers.torch.table import builds, define
from tosaic.importers.torch.training import warn_if_training
from tosaic.importers.torch.values import reshaped
from tosaic.ir import Node
from tosaic.ops import Clamp, Operand, add, greater, mul, sub, where

_positive, _negative = Clamp(low=0.0), Clamp(high=0.0)


@builds("gelu")
def gelu(x: Node, approximate: str) -> Node:
    if approximate == "tanh":
        step = tanh(mul(mul(x, add(mul(mul(x, x), 0.044715), 1)), math.sqrt(2 / math.pi)))
    else:
        step = erf(mul(x, math.sqrt(0.5)))
    return mul(x, mul(add(step, 1), 0.5))


@builds("hardsigmoid")
def hardsigmoid(x: Node) -> Node:
    return mul(add(Clamp(-3.0, 3.0)(x), 3), 1 / 6)


@builds("leaky_relu")
def leaky_relu(x: Node, negative_slope: Operand) -> Node:
    return add(_positive(x), mul(_negative(x), negative_slope))


@builds("prelu")
def prelu(x: Node, weight: Node) -> Node:
    shape = (weight.size, *(1,) * (x.rank - 2)) if weight.size > 1 else ()
    return leaky_relu(x, reshaped(weight, shape))


@builds("rrelu")
def rrelu(x: Node, lower: float, upper: float, training: bool) -> Node:
    warn_if_training(training)
    return leaky_relu(x, (lower + upper) / 2)


@builds("elu")
def elu(x: Node, alpha: float, scale: float = 1, input_scale: float = 1) -> Node:
    below = expm1(mul(_negative(x), input_scale))
    return add(times(_positive(x), scale), mul(below, alpha * scale))


@builds("softplus")
def softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    scaled = x if beta == 1 else mul(x, beta)
    smooth = add(_positive(scaled), log1p(exp(mul(absolute(scaled), -1))))
    return where(greater(scaled, threshold), x, times(smooth, 1 / beta))


@builds("glu")
def glu(x: Node, dim: int) -> Node:
    values, gates = ops.chunks(x, dim, 2)
    return mul(values, sigmoid(gates))


define({
    "relu": lambda x: clamp(x, 0),
    "relu6": lambda x: clamp(x, 0, 6),
    "hardtanh": lambda x, min_val, max_val: clamp(x, min_val, max_val),
    "silu": lambda x: mul(x, sigmoid(x)),
    "hardswish": lambda x: mul(x, hardsigmoid(x)),
    "mish": lambda x: mul(x, tanh(softplus(x))),
    "celu": lambda x, alpha: elu(x, alpha, input_scale=1 / alpha),
    "log_sigmoid log_sigmoid_forward": lambda x: softplus(x, beta=-1),
    "softshrink": lambda x, lambd: sub(x, Clamp(-lambd, lambd)(x)),
    "hardshrink": lambda x, lambd: where(greater(absolute(x), lambd), x, 0),
    "threshold": lambda x, threshold, value: where(greater(x, threshold), x, value),
})  # fmt: skip
