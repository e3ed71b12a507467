"""Rearranges the input of a dilated convolution, so that a plain one gives the same bits."""

from dataclasses import replace

from torch import Tensor

from tosaic.ir import Node, with_axis
from tosaic.ops.lowering import filled, joined, reshaped, sliced
from tosaic.ops.window import Window


def folded_columns(x: Node, weight: Tensor, window: Window) -> tuple[Node, Tensor, Window]:
    """For a depthwise kernel: with `dilation` columns as one pixel, taps are neighbours across.

    The new result may have columns to spare.
    """
    x, before, after = _in_whole_steps(x, weight, window, 2)
    rate = window.dilation[1]
    image = reshaped(x, (*x.shape[:2], x.shape[2] // rate, rate * x.shape[3]))
    travel = Window(window.stride, (*window.pad[:2], before, after), (window.dilation[0], 1))
    return image, weight.repeat(rate, 1, 1, 1), travel


def gathered_taps(
    x: Node, weight: Tensor, window: Window, axis: int
) -> tuple[Node, Tensor, Window]:
    """What the taps along an axis read is joined as channels, and one tap reads all of that."""
    i, (top, bottom, left, right) = axis - 1, window.pad
    length = (window.counts(x.shape, weight.shape[1:3])[i] - 1) * window.stride[i] + 1
    starts = (tap * window.dilation[i] - window.pad[2 * i] for tap in range(weight.shape[axis]))
    across = replace(window, pad=(top, bottom, 0, 0), dilation=(window.dilation[0], 1))
    down = replace(window, pad=(0, 0, left, right), dilation=(1, window.dilation[1]))
    return (
        joined([_spanning(x, axis, start, start + length) for start in starts], 3),
        weight.movedim(axis, 2).flatten(2).unsqueeze(axis),
        across if axis == 2 else down,
    )


def folded_rows(x: Node, weight: Tensor, window: Window) -> tuple[Node, Window]:
    """For a kernel of one column: with `dilation` rows laid out as one, taps are neighbours.

    The new result may have rows to spare.
    """
    x, above, below = _in_whole_steps(x, weight, window, 1)
    rate = window.dilation[0]
    image = reshaped(x, (1, x.shape[1] // rate, rate * x.shape[2], x.shape[3]))
    return image, Window(pad=(above, below, 0, 0))


def _in_whole_steps(x: Node, weight: Tensor, window: Window, axis: int) -> tuple[Node, int, int]:
    """`x` padded to a multiple of the dilation, and the padding still due, in such steps."""
    rate, count = window.dilation[axis - 1], window.counts(x.shape, weight.shape[1:3])[axis - 1]
    before, spare = divmod(window.pad[2 * axis - 2], rate)
    steps = -(-(spare + x.shape[axis]) // rate)
    after = -(-count // rate) + weight.shape[axis] - 1 - before - steps
    return _spanning(x, axis, -spare, steps * rate - spare), before, max(after, 0)


def _spanning(x: Node, axis: int, start: int, stop: int) -> Node:
    """A slice that has zeros where it lies outside `x`."""
    first, last = max(start, 0), min(stop, x.shape[axis])

    def zeros(count: int) -> list[Node]:
        return [filled(x.type, with_axis(x.shape, axis, count))] if count else []

    if first >= last:
        return zeros(stop - start)[0]
    return joined([*zeros(first - start), sliced(x, axis, first, last), *zeros(stop - last)], axis)
