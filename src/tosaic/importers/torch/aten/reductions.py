"""Reductions and scans."""

from collections.abc import Callable

from tosaic import ops
from tosaic.importers.torch.table import define
from tosaic.ir import DType, Node
from tosaic.ops.composites import reductions
from tosaic.ops.composites.functions import log_add_exp
from tosaic.ops.composites.reductions import axes, line, running_extreme, scan


def _quantifier(reduce: Callable[[Node, list[int]], Node]) -> Callable[..., Node]:
    """For `any` and `all` alone, an empty list means no axis."""
    return lambda x, dim=None: reduce(ops.cast(x, DType.BOOL), [] if dim == [] else axes(x, dim))


def _with_mean(statistic: Callable[..., Node]) -> Callable[..., list[Node]]:
    return lambda x, dim=None, unbiased=True, correction=None: [
        statistic(x, dim, unbiased, correction),
        ops.mean(x, axes(x, dim)),
    ]


define({
    "sum": lambda x, dim=None: reductions.total(x, dim) if x.size else None,
    "prod": reductions.product,
    "argmax": reductions.argmax,
    "argmin": reductions.argmin,
    "var": reductions.variance,
    "std": reductions.deviation,
    "logsumexp": reductions.logsumexp,
    "linalg_vector_norm": reductions.vector_norm,
    "cdist _cdist_forward": lambda x, x2, p, **_: reductions.distances(x, x2, p),
    "cumsum": reductions.cumsum,
    "mean": lambda x, dim=None: ops.mean(x, axes(x, dim)),
    "amax max": lambda x, dim=None: ops.largest(x, axes(x, dim)),
    "amin min": lambda x, dim=None: ops.smallest(x, axes(x, dim)),
    "any": _quantifier(ops.largest),
    "all": _quantifier(ops.smallest),
    "var_mean": _with_mean(reductions.variance),
    "std_mean": _with_mean(reductions.deviation),
    "softmax _softmax": lambda x, dim: ops.Softmax(line(x, dim)[1])(line(x, dim)[0]),
    "log_softmax _log_softmax": lambda x, dim: ops.log_softmax(*line(x, dim)),
    "cumprod": lambda x, dim: scan(x, dim, ops.mul),
    "logcumsumexp": lambda x, dim: scan(x, dim, log_add_exp),
    "cummax": lambda x, dim: running_extreme(x, dim, ops.maximum),
    "cummin": lambda x, dim: running_extreme(x, dim, ops.minimum),
})  # fmt: skip
