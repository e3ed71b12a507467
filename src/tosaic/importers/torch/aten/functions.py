"""Mathematical functions."""

import math

from tosaic.importers.torch.table import define
from tosaic.ir import DType
from tosaic.ops import mul, sub
from tosaic.ops.composites import functions
from tosaic.ops.composites.values import truncated

define({
    "abs": functions.magnitude,
    "acos": functions.acos,
    "acosh": functions.acosh,
    "asin": functions.asin,
    "asinh": functions.asinh,
    "atan": functions.atan,
    "atan2": functions.atan2,
    "atanh": functions.atanh,
    "ceil": lambda x: functions.ceil(x) if x.dtype is DType.FLOAT32 else x,
    "cos": functions.cos,
    "cosh": functions.cosh,
    "erf": functions.erf,
    "erfc": lambda x: sub(1, functions.erf(x)),
    "exp": functions.exp,
    "exp2": lambda x: functions.exp(mul(x, math.log(2))),
    "expm1": functions.expm1,
    "floor": lambda x: functions.floor(x) if x.dtype is DType.FLOAT32 else x,
    "frac": lambda x: sub(x, truncated(x)),
    "log": functions.log,
    "log10": lambda x: mul(functions.log(x), 1 / math.log(10)),
    "log1p": functions.log1p,
    "log2": lambda x: mul(functions.log(x), 1 / math.log(2)),
    "logaddexp": functions.log_add_exp,
    "logaddexp2": lambda x, other: functions.log_add_exp(x, other, base=2),
    "logit": functions.logit,
    "reciprocal": functions.reciprocal,
    "round": functions.round_half_even,
    "rsqrt": functions.rsqrt,
    "sigmoid": functions.sigmoid,
    "sign sgn": functions.sign,
    "sin": functions.sin,
    "sinc": functions.sinc,
    "sinh": functions.sinh,
    "sqrt": functions.sqrt,
    "tan": functions.tan,
    "tanh": functions.tanh,
    "trunc": lambda x: truncated(x) if x.dtype is DType.FLOAT32 else x,
})  # fmt: skip
