"""Turns "element i of the result is element positions[i] of the operands" into few, plain moves."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from tosaic import ops
from tosaic.ir import Node, constant, inverse
from tosaic.ops.composites.limits import check_working

_MAX_PIECES = 4
"""A result that changes operand more often than this along every axis is gathered as a whole."""


def numbered(sources: Sequence[Node]) -> list[Tensor]:
    """The position of each element. They count from 1, so that 0 can stand for a zero."""
    check_working(sum(x.size for x in sources))
    starts = accumulate((x.size for x in sources), initial=1)
    return [
        torch.arange(start, start + x.size).reshape(x.shape)
        for start, x in zip(starts, sources, strict=False)
    ]


def rearranged(sources: Sequence[Node], positions: Tensor) -> Node:
    sources = [constant(0, sources[0].dtype), *sources]
    starts = torch.tensor(list(accumulate((x.size for x in sources), initial=0)))

    def assemble(positions: Tensor, owners: Tensor) -> Node:
        first, last = map(int, owners.aminmax())
        if first == last:
            return _from_one(sources[first], positions - starts[first])
        for axis in range(owners.dim()):
            changes = owners.diff(dim=axis).movedim(axis, 0).unsqueeze(-1).flatten(1).any(1)
            cuts = [0, *(changes.nonzero().flatten() + 1).tolist(), owners.shape[axis]]
            if 1 < len(cuts) - 1 <= _MAX_PIECES:
                pieces = [
                    assemble(*(x.narrow(axis, start, stop - start) for x in (positions, owners)))
                    for start, stop in pairwise(cuts)
                ]
                return ops.concat(pieces, axis)
        if len(axes := _varying_axes(owners)) == 1:  # Interleaved, as by x[..., ::2] = y.
            (axis,) = axes
            labels = _along(owners, axes)
            groups = [(labels == owner).nonzero().flatten() for owner in labels.unique()]
            pieces = [
                assemble(*(x.index_select(axis, group) for x in (positions, owners)))
                for group in groups
            ]
            return ops.take(ops.concat(pieces, axis), axis, torch.cat(groups).argsort().tolist())
        return _from_one(ops.concat([ops.reshape(x, [-1]) for x in sources], 0), positions)

    return assemble(positions, torch.bucketize(positions.contiguous(), starts, right=True) - 1)


def _from_one(x: Node, positions: Tensor) -> Node:
    """One Take for each set of axes that move together; the other axes are only permuted."""
    if x.value is not None:
        return constant(x.value.flatten()[positions], x.dtype)
    coordinates = [
        positions // math.prod(x.shape[axis + 1 :]) % size for axis, size in enumerate(x.shape)
    ]
    groups: list[tuple[list[int], list[int]]] = []  # Axes of x, and of the result.
    for axis, coordinate in enumerate(coordinates):
        old, new = [axis], _varying_axes(coordinate)
        for linked in [group for group in groups if set(group[1]) & set(new)]:
            groups.remove(linked)
            old, new = sorted(old + linked[0]), sorted({*new, *linked[1]})
        groups.append((old, new))
    groups.sort()

    y = ops.permute(x, [axis for old, _ in groups for axis in old])
    y = ops.reshape(y, [math.prod(x.shape[axis] for axis in old) for old, _ in groups])
    for i, (old, new) in enumerate(groups):
        indices = torch.tensor(0)
        for axis in old:
            indices = indices * x.shape[axis] + _along(coordinates[axis], new)
        y = ops.take(y, i, indices.tolist())

    moved = [axis for _, new in groups for axis in new]
    y = ops.reshape(y, [positions.shape[axis] for axis in moved])
    y = ops.permute(y, inverse([sorted(moved).index(axis) for axis in moved]))
    y = ops.reshape(y, [n if axis in moved else 1 for axis, n in enumerate(positions.shape)])
    return ops.expand(y, positions.shape)


def _varying_axes(x: Tensor) -> list[int]:
    return [axis for axis in range(x.dim()) if bool((x != x.narrow(axis, 0, 1)).any())]


def _along(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The flattened values of a tensor that is the same along every other axis."""
    return x[tuple(slice(None) if axis in axes else 0 for axis in range(x.dim()))].flatten()
