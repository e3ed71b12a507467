"""Pools and resizes."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from tosaic import ops
from tosaic.frontend import limits
from tosaic.frontend.aten.layers import each
from tosaic.frontend.table import builds
from tosaic.ir import Node, TensorType


def max_pool(
    count: int,
    x: Node,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> Node:
    x = ops.with_rank(x, count + 2)
    return ops.max_pool(x, _sweeps(x, ceil_mode, kernel_size, stride, padding, dilation))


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
    sweeps = _sweeps(x, ceil_mode, kernel_size, stride, padding, [1])
    return ops.average_pool(x, sweeps, count_include_pad, divisor_override)


def _sweeps(
    x: Node, ceil_mode: bool, kernel: Sequence[int], stride: Sequence[int], *rest: Sequence[int]
) -> list[ops.Sweep]:
    """An empty stride stands for the kernel's size."""
    columns = [each(values, x.rank - 2) for values in (kernel, stride or kernel, *rest)]
    return [
        ops.Sweep(size, kernel, stride, padding, dilation, ceil_mode)
        for size, kernel, stride, padding, dilation in zip(x.shape[2:], *columns, strict=True)
    ]


def adaptive_pool(count: int, average: bool, x: Node, out: TensorType, **_: object) -> Node:
    return ops.adaptive_pool(ops.with_rank(x, count + 2), out.shape[-count:], average)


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
    builds(f"adaptive_max_pool{_n}d")(partial(adaptive_pool, _n, False))
    builds(f"adaptive_avg_pool{_n}d _adaptive_avg_pool{_n}d")(partial(adaptive_pool, _n, True))

for _name in """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
""".split():  # noqa: SIM905
    builds(_name)(partial(resize, getattr(torch.ops.aten, _name).default))
