"""Discrete Fourier transforms, of signals given as their parts: [real] or [real, imaginary].

A short transform is one matrix, and a long one is two small ones with twiddle factors between
them (Cooley and Tukey, 1965). All of it is kept at 16 bits, its weights too.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor

from tosaic import ops
from tosaic.ir import DType, Node, constant, high_precision
from tosaic.ops.composites.limits import check_working

Parts = Sequence[Node]

_MACS_A_WEIGHT = 128
"""What a weight costs, in products: 64 to fetch it on Ethos-U55-128, and as much for its flash."""
_MACS_AN_ELEMENT = 1280
"""Likewise for each element's transposes and twiddle factors, in a factored transform. Fitted to
Vela's estimates for 128 to 512 points, in 1 and 48 frames, on Ethos-U55-128 and U85-256."""


def dft(
    parts: Parts,
    size: int,
    bins: int,
    *,
    inverse: bool = False,
    gain: float = 1,
    taper: Tensor | None = None,
    real: bool = False,
) -> list[Node]:
    """The first `bins` results of a transform of `size` points, along the last axis.

    A shorter signal is padded with zeros. It is multiplied by `taper` first, and the result by
    `gain`. With `real`, only the real part is computed.
    """
    *batch, length = parts[0].shape
    signals, count = [ops.reshape(x, (-1, length)) for x in parts], 1 if real else 2
    columns = _factor(size, math.prod(batch), (len(parts), length), (count, bins))
    with high_precision():
        if columns is None:
            matrix = _matrix(bins, length, size, inverse) * gain * (1 if taper is None else taper)
            y = _linear(ops.concat(signals, -1), _as_reals(matrix, len(parts), count))
            results = ops.chunks(y, -1, count)
        else:
            if taper is not None and not bool((taper == 1).all()):
                signals = [ops.mul(x, constant(taper)) for x in signals]
            results = _factored(signals, size, columns, bins, inverse, gain, count)
    return [ops.reshape(y, (*batch, bins)) for y in results]


def real_from_half(parts: Parts, size: int, gain: float = 1) -> Node:
    """The real signal whose spectrum starts with these `size // 2 + 1` bins, times `size`."""
    frequency = torch.arange(parts[0].shape[-1])
    mirrored = (frequency > 0) & (2 * frequency < size)
    return dft(parts, size, size, inverse=True, gain=gain, taper=1.0 + mirrored, real=True)[0]


def stft(parts: Parts, window: Tensor, hop: int, bins: int, gain: float = 1) -> list[Node]:
    """The spectra [batch, frames, bins] of signals [batch, time], in frames as long as `window`."""
    (batch, time), size = parts[0].shape, len(window)
    count = 1 + (time - size) // hop
    if count == 1 or _factor(size, batch * count, (len(parts), size), (2, bins)):
        return dft([frames(x, size, hop) for x in parts], size, bins, gain=gain, taper=window)
    # One convolution reads the frames where they lie.
    matrix = _as_reals(_matrix(bins, size, size, False) * window * gain, len(parts), 2)
    x = ops.concat([ops.reshape(x, (batch, 1, time)) for x in parts], 1)

    def apply(weight: Tensor, scale: Tensor) -> Node:
        kernel = weight.unflatten(1, (len(parts), size))
        return ops.convolution(x, kernel, None, [hop], [(0, 0)], [1], 1, scale)

    with high_precision():
        return ops.chunks(ops.move_axis(with_fine_weights(apply, matrix), 1, 2), -1, 2)


def frames(x: Node, size: int, hop: int) -> Node:
    """[batch, frames, size] from [batch, time], in as many copies as frames overlap."""
    (batch, time), overlap = x.shape, -(-size // hop)
    count = 1 + (time - size) // hop
    if count <= overlap:
        x = ops.concat([ops.narrow(x, 1, i * hop, size) for i in range(count)], 1)
        return ops.reshape(x, (batch, count, size))
    hops = ops.reshape(ops.pad(x, 1, 0, (count + overlap - 1) * hop - time), (batch, -1, hop))
    shifted = [ops.narrow(hops, 1, i, count) for i in range(overlap)]
    shifted[-1] = ops.narrow(shifted[-1], 2, 0, size - (overlap - 1) * hop)
    return ops.concat(shifted, 2)


def overlap_add(x: Node, hop: int) -> Node:
    """[batch, time] from frames [batch, frames, size] that start `hop` apart."""
    batch, count, size = x.shape
    overlap = -(-size // hop)
    pieces = ops.chunks(ops.pad(x, 2, 0, overlap * hop - size), 2, overlap)
    with high_precision():
        total = reduce(ops.add, (ops.pad(y, 1, i, overlap - 1 - i) for i, y in enumerate(pieces)))
    return ops.narrow(ops.reshape(total, (batch, -1)), 1, 0, size + (count - 1) * hop)


def _factor(size: int, batch: int, given: tuple[int, int], wanted: tuple[int, int]) -> int | None:
    """The second stage's length, if two stages are cheaper. Shapes are parts by elements."""

    def cost(columns: int) -> float:
        rows = size // columns
        first = given[0] * -(-given[1] // columns) * 2 * rows
        second = 4 * columns * wanted[0] * -(-wanted[1] // rows)
        each = first * columns + second * rows + size * _MACS_AN_ELEMENT
        return batch * each + (first + second + 4 * size) * _MACS_A_WEIGHT

    best = min((n for n in range(2, math.isqrt(size) + 1) if size % n == 0), key=cost, default=None)
    whole = math.prod(given) * math.prod(wanted) * (batch + _MACS_A_WEIGHT)
    return best if best and cost(best) < whole else None


def _factored(
    parts: Parts, size: int, columns: int, bins: int, inverse: bool, gain: float, count: int
) -> list[Node]:
    """Sample `columns × a + b` goes to bin `c + rows × d`: a becomes c, and then b becomes d."""
    (batch, length), rows = parts[0].shape, size // columns
    filled, kept = -(-length // columns), -(-bins // rows)
    x = ops.concat([ops.pad(x, 1, 0, -length % columns) for x in parts], 1)
    x = ops.permute(ops.reshape(x, (batch, -1, columns)), (0, 2, 1))
    x = _linear(x, _as_reals(_matrix(rows, filled, rows, inverse), len(parts), 2))
    x = ops.permute(ops.reshape(x, (batch, 2 * columns, rows)), (0, 2, 1))  # [c, (b, part)]
    # Only the twiddles' products are computed here. The second matrix adds them up.
    twiddles = _matrix(rows, columns, size, inverse).repeat_interleave(2, 1)
    x = ops.concat([ops.mul(x, constant(t)) for t in (twiddles.real, twiddles.imag)], 2)
    turns = torch.tensor([[1, 1j], [1j, -1]])[:, None]
    second = gain * _matrix(kept, columns, columns, inverse)[:, None, :, None] * turns
    x = _linear(x, _as_reals(second.flatten(1), 1, count))
    x = ops.reshape(ops.permute(x, (0, 2, 1)), (batch, -1))
    return [ops.narrow(x, 1, i * kept * rows, bins) for i in range(count)]


def _matrix(outputs: int, inputs: int, size: int, inverse: bool) -> Tensor:
    check_working(4 * outputs * inputs)
    turns = torch.outer(torch.arange(outputs), torch.arange(inputs)).remainder(size).double() / size
    matrix = torch.exp((2j if inverse else -2j) * math.pi * turns)
    return torch.complex(*(x.round(decimals=12) for x in (matrix.real, matrix.imag)))  # True zeros.


def _as_reals(matrix: Tensor, parts: int, results: int) -> Tensor:
    """A complex matrix, for vectors that list their real parts and then their imaginary ones."""
    blocks = [[matrix.real, -matrix.imag], [matrix.imag, matrix.real]]
    return torch.cat([torch.cat(row[:parts], 1) for row in blocks[:results]]).float()


def _linear(x: Node, matrix: Tensor) -> Node:
    return with_fine_weights(lambda weight, scale: ops.linear(x, weight, None, scale), matrix)


def with_fine_weights(apply: Callable[[Tensor, Tensor], Node], matrix: Tensor) -> Node:
    """The sum of two maps with 8-bit weights, of which the second corrects the first.

    One alone would leak a loud bin into the quiet ones, only 50 dB down.
    """
    scale = (matrix.abs().max() / DType.INT8.max).clamp(min=1e-30).expand(len(matrix))
    coarse = (matrix / scale[:, None]).round() * scale[:, None]
    if torch.allclose(coarse, matrix, rtol=1e-6, atol=0):
        return apply(coarse, scale)
    return ops.add(apply(coarse, scale), apply(matrix - coarse, scale / (2 * DType.INT8.max)))
