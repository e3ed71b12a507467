"""Moves that take a few reshapes, permutes or takes."""

from collections.abc import Sequence
from itertools import accumulate

import torch

from tosaic import ops
from tosaic.ir import DType, Node, constant


def split_with_sizes(x: Node, sizes: Sequence[int], axis: int) -> list[Node]:
    starts = accumulate(sizes, initial=0)
    return [
        ops.narrow(x, axis, start, size) if size else constant([])
        for start, size in zip(starts, sizes, strict=False)
    ]


def split(x: Node, split_size: int, axis: int) -> list[Node]:
    size = x.shape[axis]
    return split_with_sizes(
        x, [min(split_size, size - i) for i in range(0, size, split_size)], axis
    )


def repeat(x: Node, repeats: Sequence[int]) -> Node:
    x = ops.with_rank(x, len(repeats))
    for axis, times in enumerate(repeats):
        x = ops.take(x, axis, [*range(x.shape[axis])] * times)
    return x


def pixel_shuffle(x: Node, n: int) -> Node:
    blocks = ops.reshape(x, (-1, x.shape[-3] // n**2, n, n, *x.shape[-2:]))
    shape = (*x.shape[:-3], -1, x.shape[-2] * n, x.shape[-1] * n)
    return ops.reshape(ops.permute(blocks, (0, 1, 4, 2, 5, 3)), shape)


def pixel_unshuffle(x: Node, n: int) -> Node:
    channels, height, width = x.shape[-3:]
    blocks = ops.reshape(x, (-1, channels, height // n, n, width // n, n))
    shape = (*x.shape[:-3], -1, height // n, width // n)
    return ops.reshape(ops.permute(blocks, (0, 1, 3, 5, 2, 4)), shape)


def triangle(x: Node, diagonal: int, upper: bool) -> Node:
    """Zeros on one side of a diagonal of the last two axes."""
    ones = torch.ones(x.shape[-2:])
    kept = ones.triu(diagonal) if upper else ones.tril(diagonal)
    return ops.where(constant(kept, DType.BOOL), x, 0)


def reflected(x: Node, before: int, after: int) -> Node:
    """Extends the last axis with its mirror images."""
    last = x.shape[-1] - 1
    margins = range(before, 0, -1), range(last - 1, last - 1 - after, -1)
    return ops.concat([ops.take(x, -1, margins[0]), x, ops.take(x, -1, margins[1])], -1)
