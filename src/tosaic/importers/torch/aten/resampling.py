"""Pools and resizes."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from tosaic import ops
from tosaic.importers.torch import limits
from tosaic.importers.torch.aten.layers import each
from tosaic.importers.torch.table import builds
from tosaic.ir import DType, Node, TensorType, constant
from tosaic.ops.pooling import adaptive_windows


def max_pool(
    count: int,
    x: Node,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> Iterator[Node]:
    x = ops.with_rank(x, count + 2)
    pools = _pool_windows(x, ceil_mode, kernel_size, stride, padding, dilation)
    yield ops.max_pool(x, pools)
    yield _peak_positions(x, [pool.windows() for pool in pools])


def adaptive_max_pool(count: int, x: Node, out: TensorType, **_: object) -> Iterator[Node]:
    x, sizes = ops.with_rank(x, count + 2), out.shape[-count:]
    yield ops.adaptive_pool(x, sizes, average=False)
    yield _peak_positions(x, list(map(adaptive_windows, x.shape[2:], sizes)))


def _peak_positions(x: Node, windows: Sequence[list[list[int]]]) -> Node:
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


def average_pool(
    count: int,
    x: Node,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None = None,
) -> Node:
    x = ops.with_rank(x, count + 2)
    pools = _pool_windows(x, ceil_mode, kernel_size, stride, padding, [1])
    return ops.average_pool(x, pools, count_include_pad, divisor_override)


def _pool_windows(
    x: Node, ceil_mode: bool, kernel: Sequence[int], stride: Sequence[int], *rest: Sequence[int]
) -> list[ops.PoolWindow]:
    """An empty stride stands for the kernel's size."""
    columns = [each(values, x.rank - 2) for values in (kernel, stride or kernel, *rest)]
    return [
        ops.PoolWindow(size, kernel, stride, padding, dilation, ceil_mode)
        for size, kernel, stride, padding, dilation in zip(x.shape[2:], *columns, strict=True)
    ]


def adaptive_average_pool(count: int, x: Node, out: TensorType, **_: object) -> Node:
    return ops.adaptive_pool(ops.with_rank(x, count + 2), out.shape[-count:], average=True)


def resize(
    kernel: Callable[..., Tensor],
    x: Node,
    out: TensorType,
    align_corners: bool | None = None,
    scale_factors: Sequence[float] | None = None,
    scales: float | None = None,
    scales_d: float | None = None,
    scales_h: float | None = None,
    scales_w: float | None = None,
    **_: object,
) -> Node:
    """PyTorch's own kernel resizes an identity along each axis in turn, which gives its matrix."""
    count = x.rank - 2
    factors = scale_factors or [scales_d, scales_h, scales_w or scales][-count:]
    matrices = []
    for i, (old, new) in enumerate(zip(x.shape[2:], out.shape[2:], strict=True)):
        limits.check_working(old * max(old, new))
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


for _n in (1, 2, 3):
    builds(f"max_pool{_n}d max_pool{_n}d_with_indices")(partial(max_pool, _n))
    builds(f"avg_pool{_n}d")(partial(average_pool, _n))
    builds(f"adaptive_max_pool{_n}d")(partial(adaptive_max_pool, _n))
    builds(f"adaptive_avg_pool{_n}d _adaptive_avg_pool{_n}d")(partial(adaptive_average_pool, _n))

for _name in """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
""".split():  # noqa: SIM905
    builds(_name)(partial(resize, getattr(torch.ops.aten, _name).default))
