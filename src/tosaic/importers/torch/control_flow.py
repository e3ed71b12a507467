"""PyTorch's branches and loops, which hold graphs of their own. Loops are unrolled."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tosaic.importers.torch.refusals import DATA_DEPENDENT
from tosaic.importers.torch.traced import Traced
from tosaic.ir import Node, unsupported

Body = Callable[..., list[Any]]
"""Interprets a graph on traced tensors, and gives its flattened results."""


def _decided(condition: Any) -> bool | None:
    """None if it depends on the data."""
    value = condition.read() if isinstance(condition, Traced) else condition
    if isinstance(value, Node):
        return None
    with torch._C._DisableTorchDispatch():
        return bool(value)


def _cond(condition: Any, yes: Body, no: Body, operands: Sequence[Any]) -> list[Any]:
    if (taken := _decided(condition)) is not None:
        return (yes if taken else no)(*operands)
    pairs = list(zip(yes(*operands), no(*operands), strict=True))
    if any(x.shape != y.shape for x, y in map(_tensors, pairs)):
        raise unsupported(*DATA_DEPENDENT)
    return [torch.where(condition.reshape(()).bool(), x, y) for x, y in pairs]


def _while_loop(test: Body, body: Body, carried: Sequence[Any], shared: Sequence[Any]) -> list[Any]:
    while going := _decided(test(*carried, *shared)[0]):
        carried = body(*carried, *shared)
    if going is None:
        raise unsupported(
            "this loop's count depends on the data",
            "count with a tensor that starts from a constant, and keep finished values with "
            "torch.where",
        )
    return list(carried)


def _scan(
    body: Body, carried: Sequence[Any], xs: Sequence[Tensor], shared: Sequence[Any]
) -> list[Any]:
    steps = []
    for rows in zip(*(x.unbind() for x in xs), strict=True):
        results = body(*carried, *rows, *shared)
        carried = results[: len(carried)]
        steps.append(_tensors(results[len(carried) :]))
    return [*carried, *map(torch.stack, zip(*steps, strict=True))]


def _tensors(results: Sequence[Any]) -> Sequence[Tensor]:
    if not all(isinstance(x, Tensor) for x in results):
        raise unsupported(*DATA_DEPENDENT)
    return results


OPERATORS: dict[str, Callable[..., list[Any]]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": lambda body, xs, shared: _scan(body, [], xs, shared),
}
"""Each takes the operator's arguments, with a `Body` for each graph."""
