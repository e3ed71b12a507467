"""What pools and resizes of x[batch, channels, *space] need beyond their operators."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tosaic import ops
from tosaic.ir import DType, Node, constant
from tosaic.ops.composites.limits import check_working


def peak_positions(x: Node, windows: Sequence[list[list[int]]]) -> Node:
    """Where the first largest element of each window lies in the flattened image."""
    count, sizes, counts = len(windows), x.shape[2:], []
    positions = torch.arange(math.prod(sizes)).reshape(sizes)
    for i, along in enumerate(windows):
        taps = max(map(len, along))
        picks = [window[min(tap, len(window) - 1)] for window in along for tap in range(taps)]
        x, positions = ops.take(x, 2 + i, picks), positions.index_select(i, torch.tensor(picks))
        counts += [len(along), taps]
    order = [*range(0, 2 * count, 2), *range(1, 2 * count, 2)]
    positions = positions.reshape(counts).permute(order).reshape(math.prod(counts[::2]), -1)
    x = ops.permute(ops.reshape(x, (-1, *counts)), [0, *(1 + axis for axis in order)])
    best = ops.ArgMax(2)(ops.reshape(x, (-1, *positions.shape)))
    hits = ops.equal(best, constant(torch.arange(positions.shape[1]), DType.INT32))
    return ops.total(ops.mul(ops.cast(hits, DType.INT32), constant(positions, DType.INT32)), [2])


def interpolate(
    x: Node,
    sizes: Sequence[int],
    kernel: Callable[..., Tensor],
    align_corners: bool | None,
    factors: Sequence[float | None],
) -> Node:
    """Resizes as `kernel` does, which is one of ATen's `upsample_*` operators.

    The kernel resizes an identity along each axis in turn, which gives that axis's matrix.
    """
    count = x.rank - 2
    matrices = []
    for i, (old, new) in enumerate(zip(x.shape[2:], sizes, strict=True)):
        check_working(old * max(old, new))
        # The other axes keep two elements, since some kernels treat a size of 1 specially.
        basis = torch.eye(old).reshape(1, old, *(old if j == i else 1 for j in range(count)))
        basis = basis.expand(1, old, *(old if j == i else 2 for j in range(count))).contiguous()
        result = kernel(
            basis,
            [new if j == i else 2 for j in range(count)],
            *([] if align_corners is None else [align_corners]),
            *(factors[i] if j == i else None for j in range(count)),
        )
        matrices.append(result[0].movedim(1 + i, 0).reshape(new, old, -1)[..., 0].contiguous())
    return ops.resize(x, matrices)
