"""A convolution with stored weights as TOSA nodes, in the shape that the NPU runs fastest."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from tosaic import tosa
from tosaic.ir import DType, Node, Shape, TensorType, constant
from tosaic.ops.lowering import Lowering, rescale, reshaped, sliced
from tosaic.targets import costs, limits
from tosaic.tosa import Edges, Pair
from tosaic.tosa.op import accumulator


@dataclass(frozen=True)
class Window:
    """How a kernel travels over the height and width of x[N, H, W, C]."""

    stride: Pair = (1, 1)
    pad: Edges = (0, 0, 0, 0)
    dilation: Pair = (1, 1)

    def span(self, axis: int, taps: int) -> int:
        return (taps - 1) * self.dilation[axis] + 1

    def counts(self, shape: Shape, kernel: Shape) -> Pair:
        height, width = (
            (shape[1 + i] + sum(self.pad[2 * i : 2 * i + 2]) - self.span(i, kernel[i]))
            // self.stride[i]
            + 1
            for i in (0, 1)
        )
        return height, width

    def fitted(self, x: Node, kernel: Shape) -> tuple[Node, "Window"]:
        """TOSA's windows must end on the edge: trims the padding, and then the input, to suit."""
        pad, stride = list(self.pad), list(self.stride)
        for i, count in enumerate(self.counts(x.shape, kernel)):
            reach = (count - 1) * stride[i] + self.span(i, kernel[i]) - pad[2 * i]
            pad[2 * i + 1] = max(reach - x.shape[1 + i], 0)
            x = sliced(x, 1 + i, 0, min(reach, x.shape[1 + i]))
            stride[i] = stride[i] if count > 1 else 1
        edges = (pad[0], pad[1], pad[2], pad[3])
        return x, Window((stride[0], stride[1]), edges, self.dilation)


def fold_width(weight: Tensor, window: Window, width: int, pixels: int) -> tuple[Tensor, Window]:
    """The same convolution, on an image whose neighbouring columns are packed into channels.

    Each result holds `pixels` columns, and each input `pixels × stride`, so the stride becomes 1.
    In NHWC both packings are mere reshapes.
    """
    outputs, rows, taps, inputs = weight.shape
    stride, dilation, left = window.stride[1], window.dilation[1], window.pad[2]
    packed = pixels * stride
    before = -(-left // packed)
    first = before * packed - left
    columns = -(-(first + (pixels - 1) * stride + window.span(1, taps)) // packed)
    folded = weight.new_zeros(pixels, outputs, rows, columns * packed, inputs)
    for pixel in range(pixels):
        start = first + pixel * stride
        folded[pixel, :, :, start : start + window.span(1, taps) : dilation] = weight
    count = window.counts((1, 1, width), (1, taps))[1] // pixels
    after = max(count + columns - 1 - before - width // packed, 0)
    travel = Window(
        (window.stride[0], 1), (*window.pad[:2], before, after), (window.dilation[0], 1)
    )
    return folded.reshape(pixels * outputs, rows, columns, packed * inputs), travel


def as_image(shape: Shape) -> Shape:
    """An NHWC shape for rows of channels. The NPU has no batch, and works on pairs of columns."""
    *rows, depth = (1, *shape)
    count, width = math.prod(rows), next((n for n in reversed(rows) if n > 1), 1)
    if max(width, count // width) > limits.MAX_SIDE:
        width = max(n for n in range(1, limits.MAX_SIDE + 1) if count % n == 0)
    return (1, count // width, width, depth)


def convolve(
    b: Lowering,
    out: TensorType,
    x: Node,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    window: Window,
    depthwise: bool = False,
    weight_dtype: DType = DType.INT8,
) -> Node:
    """Convolves with stored weight[O, H, W, I], whose rows have the given scales."""
    outputs, rows, taps, _ = weight.shape
    if (rows, taps, window) == (1, 1, Window()):
        x = reshaped(x, as_image(x.shape))
    elif (x.shape[1], rows, *window.pad[:2]) == (1, 1, 0, 0):  # A batch of signals is an image.
        x = reshaped(x, (1, x.shape[0], *x.shape[2:]))
        window = replace(window, stride=(1, window.stride[1]))
    step = scales.double() * x.type.scale
    total = torch.zeros(outputs) if bias is None else bias.double() / step
    if b.target.family and not depthwise and (pixels := _best_fold(b, x, weight, window)):
        packed = pixels * window.stride[1]
        count = window.counts(x.shape, (rows, taps))[1] // pixels
        weight, window = fold_width(weight, window, x.shape[2], pixels)
        x = reshaped(x, (*x.shape[:2], x.shape[2] // packed, x.shape[3] * packed))
        x = sliced(x, 2, 0, min(x.shape[2], count + weight.shape[2] - 1 - window.pad[2]))
        step, total = step.repeat(pixels), total.repeat(pixels)
    elif b.target.family and depthwise and (rows, taps, window) == (1, 1, Window()):
        pixels = math.gcd(costs.FULL_DEPTH // math.gcd(outputs, costs.FULL_DEPTH), x.shape[2])
        if outputs < costs.FULL_DEPTH // 2:  # Several pixels share the lanes that one would take.
            x = reshaped(x, (*x.shape[:2], x.shape[2] // pixels, outputs * pixels))
            weight = weight.repeat(pixels, 1, 1, 1)
            step, total = step.repeat(pixels), total.repeat(pixels)
    x, window = window.fitted(x, weight.shape[1:3])
    kind = tosa.DepthwiseConv2d if depthwise else tosa.Conv2d
    result = kind(window.pad, window.stride, window.dilation, x.type.zero_point)(
        x,
        constant(
            weight.permute(1, 2, 0, 3) if depthwise else weight,
            DType.FLOAT32 if b.floating else weight_dtype,
        ),
        constant(total if b.floating else total.round(), accumulator(x.dtype)),
    )
    if not b.floating:
        factors = (step / out.scale).tolist()
        result = rescale(result, factors[:1] if len(set(factors)) == 1 else factors, out)
    return reshaped(result, out.shape)


def _best_fold(b: Lowering, x: Node, weight: Tensor, window: Window) -> int:
    """How many columns of the result to pack into channels, or 0 to leave the input unpacked."""
    height, width = window.counts(x.shape, weight.shape[1:3])

    def cycles(kernel: Tensor, travel: Window, pixels: int) -> float:
        spans = (travel.span(0, kernel.shape[1]), travel.span(1, kernel.shape[2]))
        shape = (kernel.shape[0], *spans, kernel.shape[3])
        return costs.convolution(b.target, height, width // pixels, shape, x.dtype.bits)

    options = {0: cycles(weight, window, 1)}
    if min(weight.shape[0], weight.shape[3]) < costs.FULL_DEPTH:
        for pixels in (1, 2, 4, 8):
            packed = pixels * window.stride[1]
            if packed > 1 and x.shape[2] % packed == 0 == width % pixels:
                folded = fold_width(weight, window, x.shape[2], pixels)
                options[pixels] = cycles(*folded, pixels) * costs.RESHAPE_PENALTY
    return b.choose(("fold", x.shape, weight.shape, window, x.dtype), options)


def correlate(x: Tensor, weight: Tensor, bias: Tensor, window: Window, depthwise: bool) -> Tensor:
    """The float meaning, for x[N, H, W, C] and weight[O, H, W, I]."""
    top, bottom, left, right = window.pad
    image, padding = x.permute(0, 3, 1, 2), (top, left)
    if (top, left) != (bottom, right):
        image, padding = F.pad(image, (left, right, top, bottom)), (0, 0)
    groups = weight.shape[0] if depthwise else 1
    kernel = weight.permute(0, 3, 1, 2)
    result = F.conv2d(image, kernel, bias, window.stride, padding, window.dilation, groups)
    return result.permute(0, 2, 3, 1)
