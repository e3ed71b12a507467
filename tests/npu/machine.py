"""What every Ethos-U shares: the format of commands, memory, and the walk of a kernel."""

from collections import defaultdict

import numpy as np
from ethosu.vela.ethos_u55_regs.ethos_u55_regs import cmd0, cmd1
from numpy.lib.stride_tricks import sliding_window_view

LONG = 0x4000
"""Marks a command that has a second word."""
NAMES = {code.value: code.name[4:].removeprefix("SET_") for code in cmd0}
NAMES |= {code.value + LONG: code.name[4:].removeprefix("SET_") for code in cmd1}
TABLES = "the NPU's own memory"
_STREAM, _CONFIGURATION = 2, 1


def signed(value, bits):
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def scale(value, multiplier, shift, rounding="natural"):
    kind = np.int64 if np.abs(value).max() < 2**30 else object  # The product may pass 64 bits.
    value, multiplier, shift = (np.asarray(x).astype(kind) for x in (value, multiplier, shift))
    negative = (value < 0).astype(int)
    half = (1 << shift) >> 1
    nudge = {
        "natural": half,
        "double": half + (shift > 31) * (1 - 2 * negative) * (1 << 30),
        "to zero": negative * ((1 << shift) - 1),
        "down": 0,
    }[rounding]
    return np.asarray((value * multiplier + nudge) >> shift).astype(np.int64)


class Machine:
    names = NAMES

    def __init__(self, npu, macs):
        noise = np.random.default_rng(0)  # A read of what was never written must show.
        self.macs, self.words, self.halves = macs, defaultdict(int), defaultdict(int)
        self.memory = {
            0: np.frombuffer(npu.weights, "u1"),
            1: noise.integers(0, 256, npu.scratch_bytes, "u1"),
            2: noise.integers(0, 256, npu.fast_scratch_bytes, "u1"),
            TABLES: np.zeros(48 * 1024, "u1"),
        }

    def run(self, stream):
        words = iter(np.frombuffer(stream, "<u4")[1:].tolist())
        while (action := next(words) & 0xFF) != _STREAM:
            for _ in range(2 * (action == _CONFIGURATION)):
                next(words)
        for word in words:
            name = self.names[word & 0xFFFF]
            self.halves[name] = word >> 16
            self.words[name] = next(words) if word & LONG else word >> 16
            if name.startswith("OP_") and name not in ("OP_STOP", "OP_DMA_WAIT", "OP_KERNEL_WAIT"):
                getattr(self, name[3:].lower())(word >> 16)

    def __getitem__(self, name):
        """A register. Those that hold a size less one give the size."""
        return self.words[f"{name}_M1"] + 1 if f"{name}_M1" in self.words else self.words[name]

    def field(self, name, first, bits=1):
        return self.halves[name] >> first & (1 << bits) - 1

    def bytes(self, region, start, length):
        assert start + length <= len(self.memory[region]), f"an access past region {region}"
        return self.memory[region][start : start + length]

    def dma_region(self, name):
        return TABLES if self.field(name, 8) else self.field(name, 0, 3)

    def dtype(self, port):
        size = 1 << self.field(f"{port}_PRECISION", 1 if port == "OFM" else 2, 2)
        return np.dtype(f"{'ui'[self.field(f'{port}_PRECISION', 0)]}{size}")

    def zero_point(self, port):
        value = self[f"{port}_ZERO_POINT"]
        return signed(value, 16) if self.dtype(port).kind == "i" else value

    @property
    def shape(self):
        return self["OFM_HEIGHT"], self["OFM_WIDTH"], self["OFM_DEPTH"]

    def addresses(self, port, shape):
        """Of every byte of a feature map, which is two tiles where a rolling buffer wraps."""
        y, x, c = np.ogrid[: shape[0], : shape[1], : shape[2]]
        size, top = self.dtype(port).itemsize, self[f"{port}_HEIGHT0"]
        dy, dx, dc = (signed(self[f"{port}_STRIDE_{axis}"], 32) for axis in "YXC")
        assert shape[1] <= self[f"{port}_WIDTH0"], f"{port} is wider than its tile"
        rows = np.where(
            y < top, self[f"{port}_BASE0"] + y * dy, self[f"{port}_BASE2"] + (y - top) * dy
        )
        bricks = self.field(f"{port}_PRECISION", 6)
        first = rows + x * dx + (c // 16 * dc + c % 16 * size if bricks else c * size)
        assert 0 <= first.min() <= first.max() <= len(self.memory[self[f"{port}_REGION"]]) - size
        return first[..., None] + np.arange(size)

    def load(self, port, shape):
        raw = self.memory[self[f"{port}_REGION"]][self.addresses(port, shape)]
        return raw.view(self.dtype(port))[..., 0].astype(np.int64)

    def store(self, values):
        raw = np.ascontiguousarray(values.astype(self.dtype("OFM")))[..., None].view("u1")
        self.memory[self["OFM_REGION"]][self.addresses("OFM", values.shape)] = raw

    def broadcast_shape(self, name):
        return [1 if self.field(name, axis) else n for axis, n in enumerate(self.shape)]

    @property
    def strides(self):
        return [
            1 + self.field("KERNEL_STRIDE", low) + 2 * self.field("KERNEL_STRIDE", high)
            for low, high in ((1, 9), (0, 6))
        ]

    @property
    def dilations(self):
        return [1 + self.field("KERNEL_STRIDE", bit) for bit in (4, 3)]

    def windows(self, depth):
        """As [H, W, C, kernel H, kernel W], less the zero point, and masked where padded."""
        spans = self["KERNEL_HEIGHT"], self["KERNEL_WIDTH"]
        pads = [
            [self[f"IFM_PAD_{s}"] for s in sides]
            for sides in (("TOP", "BOTTOM"), ("LEFT", "RIGHT"))
        ]
        sizes = [(self.shape[i] - 1) * self.strides[i] + spans[i] - sum(pads[i]) for i in (0, 1)]
        zoom = 2 if self["IFM_UPSCALE"] == 1 else 1
        assert self["IFM_UPSCALE"] < 2
        x = self.load("IFM", [*(-(-n // zoom) for n in sizes), depth]) - self.zero_point("IFM")
        x = x.repeat(zoom, 0).repeat(zoom, 1)[: sizes[0], : sizes[1]]
        (sy, sx), (dy, dx) = self.strides, self.dilations
        values, real = (
            sliding_window_view(np.pad(a, [*pads, (0, 0)]), spans, (0, 1))[
                ::sy, ::sx, :, ::dy, ::dx
            ]
            for a in (x, np.ones(x.shape, bool))
        )
        return np.ma.array(values, mask=~real)

    def conv(self, _):
        x = self.windows(self["IFM_DEPTH"]).data
        weights = self.weights((self.shape[2], *x.shape[3:], x.shape[2]), depthwise=False)
        total = np.tensordot(x.astype(float), weights.astype(float), ([3, 4, 2], [1, 2, 3]))
        self.finish(total.astype(np.int64))  # 53 bits hold every sum.

    def depthwise(self, _):
        x = self.windows(self.shape[2]).data
        self.finish((x * self.weights((*x.shape[2:], 1), depthwise=True)[..., 0]).sum((3, 4)))

    def scale_records(self, name, count):
        """Ten bytes for each channel, as integers."""
        raw = self.bytes(self["SCALE_REGION"], self[f"{name}_BASE"], 10 * count).reshape(-1, 10)
        return np.array([int.from_bytes(record, "little") for record in raw], object)

    def weight_stream(self, core):
        name = f"WEIGHT{core or ''}"
        return self.bytes(self["WEIGHT_REGION"], self[f"{name}_BASE"], self[f"{name}_LENGTH"])

    def clipped(self, values):
        is_signed = self.dtype("OFM").kind == "i"
        ends = (self[f"ACTIVATION_{end}"] for end in ("MIN", "MAX"))
        return values.clip(*(signed(end, 16) if is_signed else end for end in ends))

    def look_up(self, values, start, wide):
        """An 8-bit entry, or a 16-bit interpolation with 7 bits of fraction."""
        if not wide:
            return self.bytes(TABLES, start, 256).view("i1")[values + 128].astype(np.int64)
        base, slope = self.bytes(TABLES, start, 2048).view("i2").reshape(512, 2).T.astype(np.int64)
        return (base[(values >> 7) + 256] << 7) + slope[(values >> 7) + 256] * (values & 127)
