"""Pools and resizes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from tosaic import ops
from tosaic.importers.torch.aten.layers import each
from tosaic.importers.torch.table import builds
from tosaic.ir import Node, TensorType
from tosaic.ops.composites.resampling import interpolate, peak_positions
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
    yield peak_positions(x, [pool.windows() for pool in pools])


def adaptive_max_pool(count: int, x: Node, out: TensorType, **_: object) -> Iterator[Node]:
    x, sizes = ops.with_rank(x, count + 2), out.shape[-count:]
    yield ops.adaptive_pool(x, sizes, average=False)
    yield peak_positions(x, list(map(adaptive_windows, x.shape[2:], sizes)))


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
    count = x.rank - 2
    factors = scale_factors or [scales_d, scales_h, scales_w or scales][-count:]
    return interpolate(x, out.shape[2:], kernel, align_corners, factors)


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
