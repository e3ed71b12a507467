"""The operators that read an image between its pixels."""

from collections.abc import Callable

from tosaic.ir import TensorType
from tosaic.ops.sampling import DeformedPatches, GridSample, RoiAlign
from tosaic.targets.cpu.expressions import (
    Expr,
    as_integer,
    as_real,
    clamp,
    fold,
    literal,
    maximum,
    select,
)
from tosaic.targets.cpu.functions import absolute, ceil, floor, nearest
from tosaic.targets.cpu.operators import computed, lowers
from tosaic.targets.cpu.values import Builder, Coordinates, Lazy

_Taps = list[tuple[Expr, Expr]]
"""Along one axis, each pixel that is read and its weight, which is 0 outside the image."""


def _tap(whole: Expr, weight: Expr, size: int) -> tuple[Expr, Expr]:
    return as_integer(whole, 0, size - 1), select((whole >= 0) & (whole < size), weight, 0)


def _linear(position: Expr, size: int) -> _Taps:
    before = floor(position)
    part = position - before
    return [_tap(before, 1 - part, size), _tap(before + 1, part, size)]


def _blend(pixel: Callable[[Expr, Expr], Expr], rows: _Taps, columns: _Taps) -> Expr:
    first, *rest = (pixel(y, x) * (down * across) for y, down in rows for x, across in columns)
    return sum(rest, first)


@lowers(GridSample)
def _grid_sample(b: Builder, op: GridSample, out: TensorType, x: Lazy, grid: Lazy) -> Lazy:
    x = b.cheap(x)

    def taps(unit: Expr, size: int) -> _Taps:
        start, span = (0.0, size - 1) if op.align_corners else (-0.5, size)
        position = (unit + 1) * (span / 2)
        if op.padding == "reflection" and span:
            position = span - absolute(position - floor(position / (2 * span)) * (2 * span) - span)
        position = position + start
        if op.padding != "zeros":
            position = clamp(position, 0, size - 1)
        if op.nearest:
            return [_tap(nearest(position), literal(1.0), size)]
        return _linear(position, size)

    def element(at: Coordinates) -> Expr:
        columns, rows = (taps(grid(at[0], *at[2:], literal(i)), x.shape[3 - i]) for i in (0, 1))
        return _blend(lambda *pixel: x(*at[:2], *pixel), rows, columns)

    # With channels innermost, the weights are worked out once for all of them.
    return b.copied(computed(out, element).to(out), order=(0, 2, 3, 1))


@lowers(RoiAlign)
def _roi_align(
    b: Builder, op: RoiAlign, out: TensorType, x: Lazy, batch: Lazy, regions: Lazy
) -> Lazy:
    x = b.cheap(x)

    def mean_along(axis: int, at: Coordinates, value: Callable[[_Taps], Expr]) -> Expr:
        size, bins = x.shape[2 + axis], op.size[axis]
        start, stop = (
            regions(at[0], literal(i - axis)) * float(op.scale) - 0.5 * op.aligned for i in (1, 3)
        )
        step = (stop - start if op.aligned else maximum(stop - start, 1)) / bins
        count = literal(op.ratio) if op.ratio else as_integer(ceil(step), 0, op.MOST_SAMPLES)
        share = 1 / as_real(maximum(count, 1))

        def sample(i: Expr) -> Expr:
            position = start + step * ((as_real(i) + 0.5) * share + at[2 + axis])
            inside = (position >= -1) & (position <= size)
            return select(inside, value(_linear(clamp(position, 0, size - 1), size)), 0)

        # The estimate takes a region to be the whole image.
        usual = op.ratio or max(-(-size // bins), 2)
        return fold("add", usual, sample, None if op.ratio else count) * share

    def element(at: Coordinates) -> Expr:
        def pixel(row: Expr, column: Expr) -> Expr:
            return x(clamp(batch(at[0]), 0, x.shape[0] - 1), at[1], row, column)

        def across(rows: _Taps) -> Expr:
            return mean_along(1, at, lambda columns: _blend(pixel, rows, columns))

        return mean_along(0, at, across)

    return b.copied(computed(out, element).to(out))


@lowers(DeformedPatches)
def _deformed_patches(
    b: Builder, op: DeformedPatches, out: TensorType, x: Lazy, offsets: Lazy, *mask: Lazy
) -> Lazy:
    x, (batch, rows, columns, depth, count) = b.cheap(x), out.shape
    groups = offsets.shape[1] // (2 * count)
    grouped = out.shaped((batch, rows, columns, groups, depth // groups, *op.kernel))

    def element(at: Coordinates) -> Expr:
        image, *pixel, group, channel = at[:5]
        tap = group * count + at[5] * op.kernel[1] + at[6]
        down, across = (
            _linear(
                offsets(image, tap * 2 + i, *pixel)
                + (pixel[i] * op.stride[i] + at[5 + i] * op.dilation[i] - op.pad[i]),
                x.shape[2 + i],
            )
            for i in (0, 1)
        )
        value = _blend(lambda *p: x(image, group * (depth // groups) + channel, *p), down, across)
        return value * mask[0](image, tap, *pixel) if mask else value

    patches = computed(grouped, element).to(out)
    return b.copied(patches, order=(0, 1, 2, 3, 5, 6, 4)).reshaped(out.shape)
