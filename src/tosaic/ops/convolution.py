"""A convolution with stored weights as TOSA nodes, in the form that the NPU runs fastest."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from tosaic import tosa
from tosaic.ir import DType, Node, TensorType, constant
from tosaic.ops.dilation import packed_columns, undilated
from tosaic.ops.lowering import Lowering, copied, is_port, joined, rescale, reshaped, sliced
from tosaic.ops.port_types import FROM_UNSIGNED
from tosaic.ops.window import POINTWISE, Window, as_image, fold_width
from tosaic.targets import EthosU
from tosaic.targets.ethos_u import costs, limits
from tosaic.tosa.op import accumulator

_BAND_BYTES = 1 << 15
_GATHERING = 128
"""Copying what each tap reads costs about as much as so many phases × output channels."""
_THIN_INPUT = 32
"""Up to this depth, the multipliers wait for the output unit, so a second tap costs nothing."""


@dataclass(frozen=True)
class _Form:
    """Every form gives the same bits."""

    pixels: int = 0
    """If not 0, so many results lie side by side, and the stride is packed into the channels."""
    staged: bool = False
    """Whether a port is copied into SRAM first, in whole bursts, rather than read in thin ones."""
    group: int = 0
    """If not 0, each operation computes only so many channels, and so more pixels at a time."""
    zeros: int = 0
    """Taps of zeros on the right. With one, Vela takes more pixels at a time too, even in stripes.

    They also stretch the last window to the image's edge, where slicing would rule out bricks.
    """


@dataclass(frozen=True)
class Kernel:
    """Stored weight[O, H, W, I], where I is 1 if depthwise, with each output's step and bias."""

    weight: Tensor
    scales: Tensor
    bias: Tensor
    window: Window = POINTWISE
    depthwise: bool = False
    dtype: DType = DType.INT8

    @staticmethod
    def of_integers(weight: Tensor, depthwise: bool = False) -> "Kernel":
        """Doubled, since Vela moves a RESCALE by exactly 1 into the user, even of 48 bits."""
        halves, zeros = torch.full((len(weight),), 0.5), torch.zeros(len(weight))
        return Kernel(2 * weight.char(), halves, zeros, depthwise=depthwise)

    @property
    def pointwise(self) -> bool:
        return self.weight.shape[1:3] == (1, 1) and self.window == POINTWISE

    def convolve(self, b: Lowering, out: TensorType, x: Node) -> Node:
        kernel, form = self, _Form()
        if self.pointwise:
            x = reshaped(x, as_image(x.shape))
        elif (x.shape[1], self.weight.shape[1], *self.window.pad[:2]) == (1, 1, 0, 0):
            x = reshaped(x, (1, x.shape[0], *x.shape[2:]))  # A batch of signals is an image.
            kernel = replace(self, window=replace(self.window, stride=(1, self.window.stride[1])))
        if isinstance(npu := b.target, EthosU):
            if kernel._sheds_dilation(b, x):
                return kernel._undilated(b, out, x)
            forms = kernel._forms(npu, x, b.striped)
            options = {form: kernel._cycles(b, npu, x, form) for form in forms}
            key = (x.shape, x.dtype, self.weight.shape, kernel.window, is_port(x), b.shares_input)
            form = b.choose(key, options)
        if form.staged:
            bands = (band._apply(b, out, rows, form) for band, rows in kernel._staged_bands(x))
            return reshaped(joined(list(bands), 1), out.shape)
        return reshaped(kernel._apply(b, out, x, form), out.shape)

    def _sheds_dilation(self, b: Lowering, x: Node) -> bool:
        down, across = (rate if rate > limits.MAX_DILATION else 1 for rate in self.window.dilation)
        if self.depthwise:
            growth = across if self.window.stride[1] == 1 else 1
        else:
            growth = math.prod(self.weight.shape[1:3]) if down * across > 1 else 1
        if growth == 1 or growth * x.shape[3] > limits.MAX_SIDE or b.striped:
            return False
        options = {False: down * across * len(self.weight), True: _GATHERING}
        return b.choose(("dilation", x.shape, self.weight.shape, self.window), options)

    def _undilated(self, b: Lowering, out: TensorType, x: Node) -> Node:
        (batch, *_), depth = x.shape, len(self.weight)
        height, width = self.window.counts(x.shape, self.weight.shape[1:3])
        rearranged = packed_columns if self.depthwise else undilated
        x, weight, window = rearranged(x, self.weight, self.window)
        scales, bias = (each.repeat(len(weight) // depth) for each in (self.scales, self.bias))
        kernel = replace(self, weight=weight, scales=scales, bias=bias, window=window)
        shape = (batch, *window.counts(x.shape, weight.shape[1:3]), len(weight))
        y = kernel.convolve(b, out.shaped(shape), x)
        rows = height if self.depthwise else y.size // (batch * width * depth)
        y = reshaped(y, (batch, rows, y.size // (batch * rows * depth), depth))
        return reshaped(sliced(sliced(y, 1, 0, height), 2, 0, width), out.shape)

    def _apply(self, b: Lowering, out: TensorType, x: Node, form: _Form) -> Node:
        kernel, x = self._reshaped(x, form)
        step = form.group or len(kernel.weight)
        groups = (slice(first, first + step) for first in range(0, len(kernel.weight), step))
        return joined([kernel._emit(b, out, x, rows) for rows in groups], 3)

    def _staged_bands(self, x: Node) -> Iterator[tuple["Kernel", Node]]:
        """Copies of some rows at a time, so that an image of any size takes little SRAM."""
        batch, height, *_ = x.shape
        count = self.window.counts(x.shape, self.weight.shape[1:3])[0]
        step = math.ceil(count / math.ceil(x.type.bytes / _BAND_BYTES))
        whole = _in_whole_bursts(x)
        for first in range(0, count, step):
            top = first * self.window.stride[0] - self.window.pad[0]
            bottom = top + (min(step, count - first) - 1) * self.window.stride[0]
            bottom += self.window.span(0, self.weight.shape[1])
            rows = copied(sliced(whole, 1, max(top, 0), min(bottom, height)))
            pad = (max(-top, 0), max(bottom - height, 0), *self.window.pad[2:])
            kernel = replace(self, window=replace(self.window, pad=pad))
            yield kernel, reshaped(rows, (batch, rows.shape[1], *x.shape[2:]))

    def _forms(self, npu: EthosU, x: Node, striped: bool) -> Iterator[_Form]:
        """Stripes cannot pass through a reshape, a slice or a join."""
        stretched = self._unread_columns(x) if self.window.dilation[1] == 1 else 0
        if striped and not (is_port(x) or isinstance(x.op, tosa.Reshape)):
            yield _Form(zeros=stretched)
            return
        outputs, _, _, inputs = self.weight.shape
        height, width = self.window.counts(x.shape, self.weight.shape[1:3])
        folds, room = [0], not striped and self._leaves_room(npu, x)
        if min(outputs, x.shape[3]) < costs.FULL_DEPTH and (self.pointwise or not self.depthwise):
            for pixels in (1, 2, 4, 8, 16) if room else (1,):
                packed = pixels * self.window.stride[1]
                folds += [pixels] * (packed > 1 and x.shape[2] % packed == 0 == width % pixels)
        yield from map(_Form, folds)
        if self._reads_arena(npu, x) and x.shape[0] == 1:
            yield from (_Form(pixels, staged=True) for pixels in folds)
        deep = outputs > costs.FULL_DEPTH and height * width > 64
        if self.pointwise and not self.depthwise and deep:
            yield from (_Form(group=n) for n in (16, 32) if room and n < outputs <= 36 * n)
            yield from [_Form(zeros=1)] * (inputs <= _THIN_INPUT)
        if not self.depthwise and self.weight.numel() >= _BAND_BYTES and outputs % 32 == 0:
            yield _Form(group=outputs // 2)  # Seldom faster, but it changes what Vela buffers.
        if stretched:
            yield _Form(zeros=stretched)

    def _leaves_room(self, npu: EthosU, x: Node) -> bool:
        pixels = math.prod(self.window.counts(x.shape, self.weight.shape[1:3]))
        return costs.stays_in_sram(
            npu, x.type.bytes + pixels * len(self.weight) * x.dtype.bits // 8
        )

    def _reads_arena(self, npu: EthosU, x: Node) -> bool:
        held_whole = isinstance(x.op, tosa.Reshape) or x.op == FROM_UNSIGNED
        crowded_out = held_whole and not self._leaves_room(npu, x)
        return npu.dedicated_sram and (is_port(x) or crowded_out)

    def _unread_columns(self, x: Node) -> int:
        return x.shape[2] - self.window.fitted(x, self.weight.shape[1:3])[0].shape[2]

    def _reshaped(self, x: Node, form: _Form) -> tuple["Kernel", Node]:
        if form.zeros:
            window = replace(
                self.window, pad=(*self.window.pad[:3], self.window.pad[3] + form.zeros)
            )
            return replace(self, weight=F.pad(self.weight, (0, 0, 0, form.zeros)), window=window), x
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
        cropped = kernel._unread_columns(image) > 0
        in_rows = isinstance(image.op, tosa.Reshape) or cropped
        source: costs.Place = "rows" if in_rows or form.staged else "bricks"
        # A large tensor may well end up in the arena, and any other user then suffers too.
        spills = cropped and not costs.stays_in_sram(npu, 8 * x.type.bytes)
        work = costs.Convolution(
            *kernel.window.counts(image.shape, (rows, taps)),
            outputs=form.group or outputs,
            taps=rows * taps,
            inputs=0 if self.depthwise else inputs,
            bytes_each=x.dtype.bits // 8,
            input_bytes=x.type.bytes,
            source="arena" if (self._reads_arena(npu, x) or spills) and not form.staged else source,
            destination="rows" if form.pixels > 1 else "bricks",
        )
        cycles = (work.cycles(npu) + costs.OPERATION * bool(form.group)) * outputs / work.outputs
        if form.staged:
            cycles += costs.staging(npu, x.type.bytes, _in_whole_bursts(x).shape[3])
        elif form.pixels and b.shares_input:
            cycles += costs.reshaping(npu, x.type.bytes, shared=True)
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


def _in_whole_bursts(x: Node) -> Node:
    """The NPU reads across pixels only if each is exactly one brick deep."""
    row, brick = x.shape[2] * x.shape[3], costs.FULL_DEPTH * 8 // x.dtype.bits
    return x if row % brick else reshaped(x, (*x.shape[:2], row // brick, brick))
