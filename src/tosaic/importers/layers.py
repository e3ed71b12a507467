"""Layers that ONNX and TFLite have in common, on x[batch, channels, *space] where it matters."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tosaic import ops
from tosaic.importers.building import axis_of, check_shape, invalid, moved, require, shaped
from tosaic.ir import DType, Node, constant, high_precision, with_axis
from tosaic.ops.composites import convolution, indexing, reductions
from tosaic.ops.composites.arithmetic import fixed_power, quotient
from tosaic.ops.composites.limits import check_working

Edges = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class _UnevenWindow(ops.PoolWindow):
    """`padding` comes before the axis, and `after` follows it."""

    after: int = 0

    @property
    def starts(self) -> range:
        travel = self.size + self.padding + self.after - (self.kernel - 1) * self.dilation - 1
        last = min(travel + self.ceil_mode * (self.stride - 1), self.size + self.padding - 1)
        return range(-self.padding, last - self.padding + 1, self.stride)


def same_edges(
    x: Node, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> list[tuple[int, int]]:
    """The padding that gives a result for each stride. An odd element goes at the far end."""
    totals = [
        max((size - 1) // step * step + (taps - 1) * rate + 1 - size, 0)
        for size, taps, step, rate in zip(x.shape[2:], kernel, stride, dilation, strict=True)
    ]
    return [(total // 2, total - total // 2) for total in totals]


def pool_windows(
    x: Node,
    kernel: Sequence[int],
    stride: Sequence[int],
    edges: Edges,
    dilation: Sequence[int],
    ceil_mode: bool = False,
) -> list[ops.PoolWindow]:
    _check_window(x, kernel, stride, edges, dilation)
    axes = zip(x.shape[2:], kernel, stride, edges, dilation, strict=True)
    pools = [
        _UnevenWindow(size, taps, step, before, rate, ceil_mode, after)
        for size, taps, step, (before, after), rate in axes
    ]
    require(all(pool.starts for pool in pools), "the window is larger than the input")
    check_working(sum(len(pool.starts) * pool.kernel for pool in pools))
    require(all(all(pool.windows()) for pool in pools), "a window holds only padding")
    return list(pools)


def _check_window(
    x: Node, kernel: Sequence[int], stride: Sequence[int], edges: Edges, dilation: Sequence[int]
) -> None:
    require(min(*kernel, *stride, *dilation) > 0, "a window has a size or a stride under 1")
    require(min(map(min, edges)) >= 0, "its padding is negative")
    axes = zip(x.shape[2:], edges, stride, strict=True)
    check_shape([*x.shape[:2], *(max(size + sum(edge), step) for size, edge, step in axes)])


def convolved(
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Sequence[int],
    edges: Edges,
    dilation: Sequence[int],
    groups: int,
) -> Node:
    _check_window(x, weight.shape[2:], stride, edges, dilation)
    fits = x.shape[1] == weight.shape[1] * groups and weight.shape[0] % groups == 0
    require(fits, f"weights of {list(weight.shape)} do not fit {x.shape[1]} channels")
    for size, taps, edge, rate in zip(x.shape[2:], weight.shape[2:], edges, dilation, strict=True):
        require((taps - 1) * rate < size + sum(edge), "the kernel is larger than the input")
    bias = bias and shaped(bias, weight.shape[:1])
    return convolution.convolution(x, weight, bias, stride, edges, dilation, groups)


def deconvolved(
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Sequence[int],
    crop: Sequence[int],
    sizes: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Node:
    """A transposed convolution, whose result starts `crop` into each axis and has `sizes`."""
    _check_window(x, weight.shape[2:], stride, [(n, 0) for n in crop], dilation)
    require(x.shape[1] == weight.shape[0], "the weights do not fit the channels")
    axes = zip(x.shape[2:], weight.shape[2:], stride, dilation, strict=True)
    whole = [(size - 1) * step + (taps - 1) * rate + 1 for size, taps, step, rate in axes]
    check_shape([x.shape[0], weight.shape[1] * groups, *map(max, whole, sizes)])
    check_working(weight.size * math.prod(stride) * math.prod(dilation))
    extra = [size - (n - 2 * cut) for size, n, cut in zip(sizes, whole, crop, strict=True)]
    bias = bias and shaped(bias, [weight.shape[1] * groups])
    return convolution.transposed_convolution(
        x, weight, bias, stride, crop, extra, dilation, groups
    )


def interpolation(
    at: Tensor,
    size: int,
    kernel: Callable[[Tensor], Tensor],
    radius: float,
    stretch: float = 1,
    inside_only: bool = False,
) -> Tensor:
    """matrix[len(at), size], which weighs the elements by `kernel` of their distance from `at`.

    A `stretch` under 1 widens the kernel, against aliasing. Beyond the ends lie copies of the
    edge, unless only the inside counts.
    """
    reach = math.ceil(radius / stretch)
    check_working(len(at) * (size + 2 * reach))
    taps = at.floor()[:, None] + torch.arange(1 - reach, reach + 1)
    weights, nearest = kernel((taps - at[:, None]).abs() * stretch), taps.clamp(0, size - 1)
    weights = weights * (taps == nearest) if inside_only else weights
    weights = weights / weights.sum(1, keepdim=True)
    return at.new_zeros(len(at), size).scatter_add(1, nearest.long(), weights).float()


def tent(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def local_response(
    x: Node, axis: int, before: int, after: int, bias: float, alpha: float, beta: float
) -> Node:
    """x / (bias + alpha × the sum of squares over neighbouring channels) ** beta"""
    check_working(x.shape[axis] ** 2)
    band = torch.ones(x.shape[axis], x.shape[axis]).triu(-before).tril(after)
    with high_precision():
        factor = fixed_power(ops.add(ops.map_axis(ops.mul(x, x), axis, band * alpha), bias), -beta)
    return ops.mul(x, factor)


def padded(x: Node, edges: Edges, mode: str, value: Node | None = None) -> Node:
    """A negative amount crops."""
    check_shape([size + sum(edge) for size, edge in zip(x.shape, edges, strict=True)])
    for axis, (before, after) in enumerate(edges):
        x = ops.pad(x, axis, min(before, 0), min(after, 0))
        before, after, size = max(before, 0), max(after, 0), x.shape[axis]
        if not before + after:
            continue
        if mode != "constant":
            x = ops.take(x, axis, _beyond(torch.arange(-before, size + after), size, mode).tolist())
        elif value is None or value.value is not None:
            x = ops.pad(x, axis, before, after, 0 if value is None else _number(value))
        else:
            first, last = (
                [ops.expand(shaped(value, ()), with_axis(x.shape, axis, n))] if n else []
                for n in (before, after)
            )
            x = ops.concat([*first, x, *last], axis)
    return x


def _number(x: Node) -> float:
    assert x.value is not None
    return x.value.item()


def _beyond(at: Tensor, size: int, mode: str) -> Tensor:
    """The element that stands at each position, where some lie past the ends."""
    match mode:
        case "edge":
            return at.clamp(0, size - 1)
        case "wrap":
            return at % size
        case "reflect":
            period = max(2 * size - 2, 1)
            return torch.minimum(at % period, -at % period)
        case "symmetric":
            return torch.minimum(at % (2 * size), (-1 - at) % (2 * size))
    raise invalid(f"{mode!r} is no mode of padding")


def joined(parts: Sequence[Node], axis: int) -> Node:
    axis = axis_of(parts[0], axis)
    kinds = {(x.rank, with_axis(x.shape, axis, 0), x.dtype) for x in parts}
    require(len(kinds) == 1, "the parts differ in shape or type")
    return ops.concat(parts, axis)


def from_end(index: Node, size: int) -> Node:
    """Negative indices count from the end."""
    require(index.dtype is DType.INT32, "its indices are not integers")
    if index.value is not None:
        require(-size <= index.value.min() and index.value.max() < size, "an index is out of range")
        return constant(index.value % size, DType.INT32)
    return ops.where(ops.greater(0, index), ops.add(index, size), index)


def gathered(x: Node, index: Node, axis: int) -> Node:
    """x[..., index, ...]. Computed indices are not negative."""
    axis = axis_of(x, axis)
    index = index if index.value is None else from_end(index, x.shape[axis])
    shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    return ops.reshape(indexing.index_select(x, axis, index), shape)


def coordinates(x: Node, index: Node, batch_dims: int = 0) -> list[Node]:
    """An index for each leading axis of x, from index[*batch, ..., axes]."""
    shape = index.shape[:-1]
    require(x.shape[:batch_dims] == shape[:batch_dims], "the batches differ")
    batches = [
        constant(torch.arange(size).reshape(with_axis((1,) * len(shape), i, size)), DType.INT32)
        for i, size in enumerate(shape[:batch_dims])
    ]
    if index.value is None:
        return batches + [ops.reshape(i, shape) for i in ops.chunks(index, -1, index.shape[-1])]
    columns = (constant(column, index.dtype) for column in index.value.unbind(-1))
    return batches + [from_end(i, x.shape[batch_dims + n]) for n, i in enumerate(columns)]


def gathered_nd(x: Node, index: Node, batch_dims: int = 0) -> Node:
    where = coordinates(x, index, batch_dims)
    y = indexing.index(x, where) or moved(lambda at: at[tuple(i.value for i in where)], x)
    return ops.reshape(y, (*index.shape[:-1], *x.shape[len(where) :]))


def running(
    scan: Callable[[Node, int], Node], x: Node, axis: int, first: float | None, reverse: bool
) -> Node:
    """A running sum or product. With a `first` value, each result leaves its own element out."""
    axis = axis_of(x, axis)
    order = range(x.shape[axis])[:: -1 if reverse else 1]
    y = scan(ops.take(x, axis, order), axis)
    if first is not None:
        y = ops.narrow(ops.pad(y, axis, 1, 0, first), axis, 0, len(order))
    return ops.take(y, axis, order)


def divided(x: Node, y: Node) -> Node:
    """A quotient of integers is rounded towards zero."""
    return quotient(x, y, x.dtype, "trunc" if x.dtype is DType.INT32 else None)


def product(x: Node, axes: Sequence[int]) -> Node:
    for axis in axes:
        x = reductions.product(x, axis)
    return x
