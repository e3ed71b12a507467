"""Sums, extremes and their positions."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

import torch
from torch import Tensor

from tosaic import tosa
from tosaic.ir import DType, Node, Quant, Shape, TensorType, with_axis
from tosaic.ops.convolution import Kernel
from tosaic.ops.lowering import Lowering, convert, filled, joined, reshaped, scaled
from tosaic.ops.op import AlongAxis, SemanticOp
from tosaic.targets import EthosU
from tosaic.targets.ethos_u import costs, limits
from tosaic.tosa import Pair

_Steps = tuple[tuple[Shape, Pair], ...]
"""For each convolution of a sum: the image that it sees, and its kernel."""


@dataclass(frozen=True)
class Reduce(SemanticOp):
    """Collapses each of `axes` to size 1."""

    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        return x.shaped([1 if axis in self.axes else n for axis, n in enumerate(x.shape)])

    def runs(self) -> list[list[int]]:
        """The axes, with neighbours together."""
        runs = groupby(enumerate(sorted(self.axes)), key=lambda pair: pair[1] - pair[0])
        return [[axis for _, axis in run] for _, run in runs]


def _around(shape: Shape, run: list[int]) -> tuple[Shape, Shape]:
    """The shape as [outer, reduced, inner], and as it is once the run has been reduced."""
    parts = shape[: run[0]], shape[run[0] : run[-1] + 1], shape[run[-1] + 1 :]
    return tuple(map(math.prod, parts)), (*parts[0], *(1,) * len(run), *parts[2])


@dataclass(frozen=True)
class Sum(Reduce):
    gain: float = 1
    """A positive factor, applied before the one rounding: a mean keeps the output's own scale."""

    def evaluate(self, x: Tensor) -> Tensor:
        total = x.sum(self.axes, keepdim=True, dtype=x.dtype)
        return total if self.gain == 1 else total * self.gain

    def lower(self, b: Lowering, out: TensorType, x: Node) -> Node:
        x = scaled(x, self.gain)
        if x.dtype.bits == 32:
            for axis in self.axes:
                x = tosa.Reduce("REDUCE_SUM", axis)(x)
            return convert(x, out)
        *early, last = self.runs()
        terms = x
        for run in early:
            count = terms.size // math.prod(_around(x.shape, run)[1])
            x = _sum_run(b, x, run, _partial(terms, count))
        return _sum_run(b, x, last, out)


def _partial(x: Node, count: int) -> TensorType:
    """A 16-bit type that holds any sum of `count` elements: exactly, for up to 128 of 8 bits."""
    room = 128 if x.dtype is DType.INT8 else 1
    return TensorType((), DType.INT16, Quant(x.type.scale * max(count / room, 1)))


def _sum_run(b: Lowering, x: Node, run: list[int], out: TensorType) -> Node:
    """Sums with the multipliers, as a convolution with ones, which rounds only once."""
    (outer, count, inner), shape = _around(x.shape, run)
    out = out.shaped(shape)
    if count > limits.MAX_KERNEL_AREA and len(run) > 1 and inner > 1:  # This needs no reshape.
        x = _sum_run(b, x, run[-1:], _partial(x, x.shape[run[-1]]))
        return _sum_run(b, x, run[:-1], out)
    if count > limits.MAX_KERNEL_AREA:
        parts = -(-count // limits.MAX_KERNEL_AREA)
        length = -(-count // parts)
        x = reshaped(x, (outer, count, inner))
        if spare := parts * length - count:
            x = joined([x, filled(x.type, (outer, spare, inner))], 1)
        x = _sum_run(b, reshaped(x, (outer, parts, length, inner)), [2], _partial(x, length))
        return reshaped(_sum_run(b, x, [1], out), shape)
    if inner == 1:
        x = x if len(run) == 1 and run[0] == x.rank - 1 else reshaped(x, (outer, count))
        return Kernel.of_integers(torch.ones(1, 1, 1, count)).convolve(b, out, x)
    steps: _Steps = (((1, outer, count, inner), (1, count)),)
    if outer == 1:
        steps = _choose_steps(b, x, count, inner)
    for image, kernel in steps:
        last = image[1] * image[2] * image[3] == out.size * math.prod(kernel)
        result = out if last else _partial(x, math.prod(kernel))
        ones = Kernel.of_integers(torch.ones(image[3], *kernel, 1), depthwise=True)
        shape = (x.size // math.prod(kernel),)
        x = ones.convolve(b, result.shaped(shape), reshaped(x, image))
    return reshaped(x, out.shape)


def _choose_steps(b: Lowering, x: Node, count: int, inner: int) -> _Steps:
    """One window over all of x[count, inner] leaves the multipliers a single pixel to work on.

    Adding whole rows, seen as many shallow pixels, keeps them busy, and reads few scales.
    """
    heights = [n for n in range(1, limits.MAX_KERNEL_HEIGHT + 1) if count % n == 0]
    own = x.shape[1] if x.rank == 4 and x.shape[1] in heights else 1
    options: list[_Steps] = [(((1, own, count // own, inner), (own, count // own)),)]
    if not isinstance(npu := b.target, EthosU):
        return options[0]
    shallow = math.gcd(inner, costs.FULL_DEPTH)
    for rows in {own, heights[-1]} - {1}:
        columns = count // rows
        for depth in {inner, shallow}:
            first = ((1, rows, columns * inner // depth, depth), (rows, 1))
            second = ((1, columns, inner // shallow, shallow), (columns, 1))
            most = limits.MAX_KERNEL_HEIGHT if x.dtype is DType.INT8 else 1  # Or it rounds twice.
            if first[0][2] <= limits.MAX_SIDE and columns <= most:
                options.append((first, second) if columns > 1 else (first,))

    def cycles(steps: _Steps) -> float:
        total = costs.reshaping(npu, x.type.bytes, b.shares_input) * (steps[0][0] != x.shape)
        for i, ((_, height, width, depth), (rows, taps)) in enumerate(steps):
            each = 2 if i else x.dtype.bits // 8
            work = (height // rows, width // taps, depth, rows * taps, 0, each)
            total += costs.Convolution(*work, height * width * depth * each).cycles(npu)
        return total

    key = ("sum", x.shape, x.dtype, count, b.shares_input)
    return b.choose(key, {steps: cycles(steps) for steps in sorted(options)})


@dataclass(frozen=True)
class Peak(Reduce):
    """The largest or the smallest element; for booleans, `any` and `all`."""

    opcode: Literal["REDUCE_MAX", "REDUCE_MIN"] = "REDUCE_MAX"
    preserves_scale = True

    def evaluate(self, x: Tensor) -> Tensor:
        return (x.amax if self.opcode == "REDUCE_MAX" else x.amin)(self.axes, keepdim=True)

    def lower(self, b: Lowering, out: TensorType, x: Node) -> Node:
        for axis in self.axes:
            if b.target.family and axis == x.rank - 1 > 0 and x.shape[-2] > 2:
                # A pool's lanes run along the last axis, so reducing that one would use just one.
                across = tosa.Transpose((*range(axis - 1), axis, axis - 1))(x)
                x = reshaped(tosa.Reduce(self.opcode, axis - 1)(across), (*x.shape[:-1], 1))
            else:
                x = tosa.Reduce(self.opcode, axis)(x)
        return convert(x, out)


@dataclass(frozen=True)
class ArgMax(AlongAxis):
    """The position of the first largest element."""

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(with_axis(x.shape, self.axis, 1), DType.INT32)

    def evaluate(self, x: Tensor) -> Tensor:
        return x.argmax(self.axis, keepdim=True).int()

    def lower(self, b: Lowering, out: TensorType, x: Node) -> Node:
        x = reshaped(x, (1, *x.shape)) if x.rank == 1 else x
        result = tosa.ArgMax(self.axis + x.rank - len(out.shape))(x)
        # The float profile reshapes no integers.
        return reshaped(tosa.Cast(DType.FLOAT32)(result) if b.floating else result, out.shape)


def _effective(x: Node, axes: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted({axis % x.rank for axis in axes if x.rank and x.shape[axis] > 1}))


def total(x: Node, axes: Iterable[int]) -> Node:
    """Like all the reductions here, this keeps the rank."""
    axes = _effective(x, axes)
    return Sum(axes)(x) if axes else x


def mean(x: Node, axes: Iterable[int]) -> Node:
    axes = _effective(x, axes)
    return Sum(axes, 1 / math.prod(x.shape[axis] for axis in axes))(x) if axes else x


def largest(x: Node, axes: Iterable[int]) -> Node:
    axes = _effective(x, axes)
    return Peak(axes)(x) if axes else x


def smallest(x: Node, axes: Iterable[int]) -> Node:
    axes = _effective(x, axes)
    return Peak(axes, "REDUCE_MIN")(x) if axes else x
