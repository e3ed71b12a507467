"""Weight streams: how they are compressed, and the order in which each NPU reads them.

An order is an array of (output, row, column, input). Positions outside the kernel are padding.
"""

from itertools import product

import numpy as np
from ethosu import mlw_codec

from tests.npu.machine import signed

_SUBKERNEL = 8
_PADDING = np.array([[1 << 20, 0, 0, 0]])


def decode(stream):
    return np.array(mlw_codec.decode(bytearray(stream)) if len(stream) else [], np.int64)


def decode_fast(stream):
    """Ethos-U85's second format: a 32-byte header, then bytes, or indices into a palette."""
    header, body = int.from_bytes(stream[:32], "little"), stream[32:]
    if header & 1:
        return body.view("i1").astype(np.int64) - signed(header >> 104 & 255, 8)
    folded = np.array([header >> 112 + 9 * i & 511 for i in range(16)])
    bits = 2 if header & 2 else 4
    indices = body[:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1
    return ((folded >> 1) * (1 - 2 * (folded & 1)))[indices.ravel()]


def place(shape, order, values):
    weights, real = np.zeros(shape, np.int64), (order < shape).all(1)
    weights[tuple(order[real].T)] = values[: len(order)][real]
    return weights


def _blocks(size, step):
    return [range(start, min(start + step, size)) for start in range(0, size, step)]


def _nested(*levels):
    """Every sum of one offset from each level, with the last level fastest."""
    total = np.zeros((1, 4), int)
    for level in levels:
        total = (total[:, None] + level).reshape(-1, 4)
    return total


def _outputs(indices):
    return np.outer(indices, [1, 0, 0, 0])


def _inputs(indices):
    return np.outer(indices, [0, 0, 0, 1])


def _taps(positions):
    return np.array([(0, y, x, 0) for y, x in positions])


def _padding(count):
    return _PADDING.repeat(count, 0)


def u55_order(shape, block, micro, dilations, bits, depthwise, kernel_first):
    outputs, height, width, inputs = shape
    rows, columns = (
        _blocks(n, _SUBKERNEL // d) for n, d in zip((height, width), dilations, strict=True)
    )
    deep = 16 if kernel_first or bits == 16 else 32
    multiple = 4 if depthwise else 32 // bits if kernel_first else 1
    parts = []
    for os, cs, ys, xs in product(_blocks(outputs, block), _blocks(inputs, deep), rows, columns):
        taps = np.concatenate([_taps(product(ys, xs)), _padding(-len(ys) * len(xs) % multiple)])
        outer = cs[::8] if kernel_first else cs[:1]
        inner = [0] if kernel_first or depthwise else range(0, deep, 8)
        lanes = _outputs(range(micro)), _inputs(range(1 if depthwise else 8))
        parts.append(_nested(_inputs(outer), _outputs(os[::micro]), taps, _inputs(inner), *lanes))
    return np.concatenate(parts)


def u85_order(
    shape, core, cores, macs, block, micro, window, bits, depthwise, kernel_first, sparse
):
    """Also returns how many weights a core takes at a time, when all share one stream."""
    outputs, height, width, inputs = shape
    strides, dilations = window if depthwise or kernel_first else ((1, 1), window[1])
    rows, columns = (
        _blocks(n, _SUBKERNEL // d) for n, d in zip((height, width), dilations, strict=True)
    )
    if kernel_first:
        deep = 16
    elif sparse:
        deep = 128 if bits == 8 else 64
    else:
        deep = 32 if macs <= 256 and micro == 16 else 64
    at_once = 1 if depthwise else 8 if kernel_first and bits == 16 and not sparse else deep
    multiple = 10 if depthwise else (10 if bits == 16 or sparse else 5) if kernel_first else 1
    pause = (0 if bits == 8 and macs <= 256 else 2 if macs <= 512 else 6) * depthwise
    lane = 1 if depthwise else 16 if sparse else 8
    mine = [i for i in range(micro) if i // 4 % cores == core]
    parts = []
    for turn, os in enumerate(_blocks(outputs, block)):
        for cs, xs, ys in product(_blocks(inputs, deep)[:: (-1) ** turn], columns, rows):
            taps = _taps(
                (y, x)
                for top, left in product(*map(range, strides))
                for i, y in enumerate(ys[top :: strides[0]])
                for x in xs[left :: strides[1]][:: (-1) ** i]
            )
            taps = np.concatenate([taps, _padding(-len(taps) % multiple)])
            taps = np.concatenate(
                [
                    np.concatenate([group, _padding(pause)])
                    for group in taps.reshape(-1, multiple, 4)
                ]
            )
            lanes = _inputs(range(0, at_once, lane)), _outputs(mine), _inputs(range(lane))
            parts.append(_nested(_inputs(cs[::at_once]), _outputs(os[::micro]), taps, *lanes))
    return np.concatenate(parts), micro * at_once * multiple // cores
