"""A convolution with stored weights as TOSA nodes, in the form that the NPU runs fastest."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from tosaic import tosa
from tosaic.ir import DType, Node, TensorType, constant
from tosaic.ops.kernel import Window, as_image, fold_width
from tosaic.ops.lowering import Lowering, copied, is_port, joined, rescale, reshaped, sliced
from tosaic.targets import EthosU, costs
from tosaic.tosa.op import accumulator

_THIN_INPUT = 32
"""Up to this depth, the multipliers wait for the output unit, so a second tap costs nothing."""


@dataclass(frozen=True)
class _Form:
    """Every form gives the same bits."""

    pixels: int = 0
    """If not 0, the stride is packed into the input's channels, and so many results side by side."""
    staged: bool = False
    """Whether a port is copied into SRAM first, in whole bursts, rather than read in thin ones."""
    group: int = 0
    """If not 0, each operation computes only so many channels, and so more pixels at a time."""
    windowed: bool = False
    """Whether a tap of zeros is added, which has the same effect and leaves stripes possible."""


@dataclass(frozen=True)
class Kernel:
    """Stored weight[O, H, W, I], where I is 1 if depthwise, with each output's step and bias."""

    weight: Tensor
    scales: Tensor
    bias: Tensor
    window: Window = Window()
    depthwise: bool = False
    dtype: DType = DType.INT8

    @staticmethod
    def of_integers(weight: Tensor, depthwise: bool = False) -> "Kernel":
        count = len(weight)
        return Kernel(weight.char(), torch.ones(count), torch.zeros(count), depthwise=depthwise)

    @property
    def pointwise(self) -> bool:
        return self.weight.shape[1:3] == (1, 1) and self.window == Window()

    def convolve(self, b: Lowering, out: TensorType, x: Node) -> Node:
        kernel, form = self, _Form()
        if self.pointwise:
            x = reshaped(x, as_image(x.shape))
        elif (x.shape[1], self.weight.shape[1], *self.window.pad[:2]) == (1, 1, 0, 0):
            x = reshaped(x, (1, x.shape[0], *x.shape[2:]))  # A batch of signals is an image.
            kernel = replace(self, window=replace(self.window, stride=(1, self.window.stride[1])))
        if isinstance(npu := b.target, EthosU):
            options = {form: kernel._cycles(b, npu, x, form) for form in kernel._forms(npu, x)}
            key = (x.shape, x.dtype, self.weight.shape, kernel.window, is_port(x), b.shares_input)
            form = b.choose(key, options)
        if form.staged:
            x = reshaped(copied(reshaped(x, (1, 1, x.size // 16, 16))), x.shape)
        kernel, x = kernel._reshaped(x, form)
        step = form.group or len(kernel.weight)
        groups = (slice(first, first + step) for first in range(0, len(kernel.weight), step))
        return reshaped(joined([kernel._emit(b, out, x, rows) for rows in groups], 3), out.shape)

    def _forms(self, npu: EthosU, x: Node) -> Iterator[_Form]:
        outputs, _, _, inputs = self.weight.shape
        height, width = self.window.counts(x.shape, self.weight.shape[1:3])
        room = costs.stays_in_sram(npu, x.type.bytes + height * width * outputs * x.dtype.bits // 8)
        folds = [0]
        if min(outputs, x.shape[3]) < costs.FULL_DEPTH and (self.pointwise or not self.depthwise):
            for pixels in (1, 2, 4, 8, 16) if room else (1,):
                packed = pixels * self.window.stride[1]
                folds += [pixels] * (packed > 1 and x.shape[2] % packed == 0 == width % pixels)
        yield from map(_Form, folds)
        if is_port(x) and npu.dedicated_sram and not x.size % 16:
            if costs.stays_in_sram(npu, 2 * x.type.bytes):
                yield from (_Form(pixels, staged=True) for pixels in folds)
        if self.pointwise and not self.depthwise and outputs > costs.FULL_DEPTH:
            if room and height * width > 64:
                yield from (_Form(group=n) for n in (16, 32) if n < outputs <= 36 * n)
            if inputs <= _THIN_INPUT and height * width > 64:
                yield _Form(windowed=True)

    def _reshaped(self, x: Node, form: _Form) -> tuple["Kernel", Node]:
        if form.windowed:
            weight = F.pad(self.weight, (0, 0, 0, 1))
            return replace(self, weight=weight, window=Window(pad=(0, 0, 0, 1))), x
        if not form.pixels:
            return self, x
        packed, scales = form.pixels * self.window.stride[1], self.scales.repeat(form.pixels)
        if self.depthwise:
            weight, window = self.weight.repeat(form.pixels, 1, 1, 1), self.window
        else:
            weight, window = fold_width(self.weight, self.window, x.shape[2], form.pixels)
        count = self.window.counts(x.shape, self.weight.shape[1:3])[1] // form.pixels
        x = reshaped(x, (*x.shape[:2], x.shape[2] // packed, x.shape[3] * packed))
        x = sliced(x, 2, 0, min(x.shape[2], count + weight.shape[2] - 1 - window.pad[2]))
        bias = self.bias.repeat(form.pixels)
        return replace(self, weight=weight, scales=scales, bias=bias, window=window), x

    def _cycles(self, b: Lowering, npu: EthosU, x: Node, form: _Form) -> float:
        kernel, image = self._reshaped(x, form)
        outputs, rows, taps, inputs = kernel.weight.shape
        in_rows = isinstance(image.op, tosa.Reshape) or is_port(x)
        work = costs.Convolution(
            *kernel.window.counts(image.shape, (rows, taps)),
            outputs=form.group or outputs,
            taps=rows * taps,
            inputs=0 if self.depthwise else inputs,
            bytes_each=x.dtype.bits // 8,
            input_bytes=x.type.bytes,
            source="port" if is_port(x) and not form.staged else "rows" if in_rows else "bricks",
            destination="rows" if form.pixels > 1 else "bricks",
        )
        cycles = (work.cycles(npu) + costs.OPERATION * bool(form.group)) * outputs / work.outputs
        if form.staged:
            cycles += costs.staging(npu, x.type.bytes)
        elif form.pixels and b.shares_input:
            cycles += costs.element_wise(npu, x.size)
        # Each departure from the plain form costs memory or flash, so it must earn its place.
        return cycles * 1.1 ** sum(map(bool, (form.pixels > 1, form.staged, form != _Form())))

    def _emit(self, b: Lowering, out: TensorType, x: Node, rows: slice) -> Node:
        weight, step = self.weight[rows], self.scales[rows].double() * x.type.scale
        total = self.bias[rows].double() / step
        x, window = self.window.fitted(x, weight.shape[1:3])
        kind = tosa.DepthwiseConv2d if self.depthwise else tosa.Conv2d
        stored = weight.permute(1, 2, 0, 3) if self.depthwise else weight
        result = kind(window.pad, window.stride, window.dilation, x.type.zero_point)(
            x,
            constant(stored, DType.FLOAT32 if b.floating else self.dtype),
            constant(total if b.floating else total.round(), accumulator(x.dtype)),
        )
        if b.floating:
            return result
        factors = (step / out.scale).tolist()
        return rescale(result, factors[:1] if len(set(factors)) == 1 else factors, out)
