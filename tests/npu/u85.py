"""Ethos-U85."""

import numpy as np

from tests.npu import weights
from tests.npu.machine import LONG, NAMES, Machine, scale, signed

_SHORT = {
    7: "OP_RESIZE",
    264: "IFM_BROADCAST",
    298: "RESIZE_X_SCALE_M1",
    299: "RESIZE_Y_SCALE_M1",
    300: "RESIZE_X_OFFSET",
    301: "RESIZE_Y_OFFSET",
    302: "WEIGHT_FORMAT",
    308: "DMA0_IDX_REGION",
}
_LONG = {
    37: "IFM_SCALE",
    38: "IFM2_SCALE",
    39: "SCALAR",
    51: "DMA0_SRC_STRIDE0",
    52: "DMA0_SRC_STRIDE1",
    53: "DMA0_DST_STRIDE0",
    54: "DMA0_DST_STRIDE1",
    55: "DMA0_IDX",
    56: "DMA0_IDX_MAX",
    57: "DMA0_IDX_SKIP1",
    146: "WEIGHT2_BASE",
    147: "WEIGHT2_LENGTH",
    148: "WEIGHT3_BASE",
    149: "WEIGHT3_LENGTH",
    150: "RESIZE_X_STEP",
    151: "RESIZE_Y_STEP",
}
_ROUNDINGS = {0: "double", 1: "natural", 4: "to zero", 5: "down"}
_FUNCTIONS = {
    0: np.multiply,
    1: np.add,
    2: np.subtract,
    3: np.minimum,
    4: np.maximum,
    11: lambda a, b: np.sign(a * b) * (abs(a) // abs(b)),
    16: lambda a, b: -1 * (a == b),
    17: lambda a, b: -1 * (a != b),
    18: lambda a, b: -1 * (a >= b),
    19: lambda a, b: -1 * (a > b),
    33: np.bitwise_and,
    34: np.bitwise_or,
    42: lambda a, b: a & ~b,
}
_ORDERS = {0: (0, 1, 2), 1: (1, 0, 2), 2: (0, 2, 1), 3: (1, 2, 0), 6: (2, 0, 1), 7: (2, 1, 0)}
_MICROBLOCK_PIXELS = (1, 2, 4, 4, 8, 16)
_CHAINED, _NOT_STORED = 2, 3


class U85(Machine):
    names = NAMES | _SHORT | {code + LONG: name for code, name in _LONG.items()}

    def __init__(self, npu, macs):
        super().__init__(npu, macs)
        self.chained, self.accumulator = {}, 0

    def storage(self, port):
        return self.field(f"{port}_PRECISION", 14, 2)

    def load(self, port, shape):
        if self.storage(port) == _CHAINED:
            return self.chained[self[f"{port}_REGION"]]
        if self.storage(port) == _NOT_STORED:
            return np.array(signed(self["SCALAR"], 32))
        return super().load(port, shape)

    def dma_start(self, _):
        axes = self.field("DMA0_SRC_REGION", 9, 2)
        planes, rows = (self[f"DMA0_SIZE{i}"] if axes > i else 1 for i in (1, 0))
        picks = np.tile(np.arange(rows), (planes, 1))
        if self.field("DMA0_SRC_REGION", 11):
            raw = self.bytes(self["DMA0_IDX_REGION"], self["DMA0_IDX"], 4 * picks.size)
            picks = raw.view("i4").reshape(picks.shape)

        def row_of(end, plane, row):
            start = self[end] + plane * self[f"{end}_STRIDE1"] + row * self[f"{end}_STRIDE0"]
            return self.bytes(self.dma_region(f"{end}_REGION"), start, self["DMA0_LEN"])

        for (plane, row), pick in np.ndenumerate(picks):
            row_of("DMA0_DST", plane, row)[:] = row_of("DMA0_SRC", plane, int(pick))

    def weights(self, shape, depthwise):
        cores, result = min(max(self.macs // 256, 1), 4), 0
        for core in range(cores):
            order, turn = weights.u85_order(
                shape,
                core,
                cores,
                self.macs,
                self["OFM_BLK_DEPTH"],
                self.macs // 8 // _MICROBLOCK_PIXELS[self.field("ACC_FORMAT", 8, 3)],
                (self.strides, self.dilations),
                8 * self.dtype("IFM").itemsize,
                depthwise,
                self.field("KERNEL_STRIDE", 2),
                self.field("WEIGHT_FORMAT", 4),
            )
            if self.field("WEIGHT_FORMAT", 0):
                values = weights.decode_fast(self.weight_stream(0))[: len(order) * cores]
                values = values.reshape(-1, cores, turn)[:, core].ravel() if cores > 1 else values
            else:
                values = weights.decode(self.weight_stream(core))
            result += weights.place(shape, order, values)
        return result

    def conv(self, computed_weights):
        if not computed_weights:
            return super().conv(0)
        x = self.windows(self["IFM_DEPTH"]).data[..., 0, 0]
        rows = self.load("IFM2", (1, self.shape[2], x.shape[2]))[0] - self.zero_point("IFM2")
        return self.finish(x @ rows.T)

    def pool(self, mode):
        if mode == 4:
            return self.finish(np.zeros(self.shape, np.int64))
        if mode == 2:
            return self.finish(self.windows(self["IFM_DEPTH"]).data.sum((2, 3, 4))[..., None])
        x = self.windows(self.shape[2])
        x = x.reshape(*x.shape[:3], -1)
        if mode in (6, 7):  # The position, above the 16 bits of the value.
            return self.finish((x.argmax(3) << 16) + (x.max(3).data & 0xFFFF))
        assert mode != 1 or x.shape[3] == 1
        combine = {0: np.maximum, 5: np.minimum}.get(mode, np.add)
        return self.finish(np.ma.getdata({0: x.max, 5: x.min}.get(mode, x.sum)(3)), combine)

    def elementwise(self, mode):
        operands = []
        for port in ("IFM", "IFM2"):
            x = self.load(port, self.broadcast_shape(f"{port}_BROADCAST")) - self.zero_point(port)
            operands.append(scale(x, *self.fraction(port, 1)))
        self.scale_and_activate(np.broadcast_to(_FUNCTIONS[mode](*operands), self.shape))

    def resize(self, mode):
        sizes = self["KERNEL_HEIGHT"], self["KERNEL_WIDTH"]
        x = self.load("IFM", (*sizes, self.shape[2])) - self.zero_point("IFM")
        for axis, name in enumerate(("RESIZE_Y", "RESIZE_X")):
            n, offset = self[f"{name}_SCALE"], signed(self[f"{name}_OFFSET"], 12)
            step = self.field(f"{name}_STEP", 0, 4) * n + (self[f"{name}_STEP"] & 0x7FF)
            index, part = np.divmod(np.arange(self.shape[axis]) * step + offset, n)
            near, far = (x.take(index + i, axis, mode="clip") for i in (0, 1))
            part = part.reshape(-1, *(1,) * (2 - axis))
            x = {0: near * (n - part) + far * part, 2: np.where(2 * part >= n, far, near)}[mode]
        self.scale_and_activate(x << 16)

    def fraction(self, port, rounding_bits):
        name = f"{port}_SCALE"
        assert not self.field(name, 6, 5)
        return self[name], self.field(name, 0, 6), _ROUNDINGS[self.field(name, 13, rounding_bits)]

    def finish(self, total, combine=np.add):
        if source := self.field("ACC_FORMAT", 4, 2):
            total = combine(
                total, self.accumulator if source == 1 else self.load("IFM2", self.shape)
            )
        self.accumulator = signed(total, 48 if self.field("ACC_FORMAT", 0) else 32)
        if not self.field("ACC_FORMAT", 6):
            self.scale_and_activate(self.accumulator)

    def scale_and_activate(self, total):
        bias, (multiplier, shift, rounding) = 0, self.fraction("OFM", 3)
        if not self.field("OFM_PRECISION", 8):
            records = self.scale_records("SCALE", self.shape[2])
            bits = 48 if self.field("ACC_FORMAT", 0) else 32
            bias, multiplier, shift = signed(records, bits), records % 2**64 >> bits, records >> 64
        values = scale(total + bias, multiplier, shift, rounding) + self.zero_point("OFM")
        if not self.field("ACTIVATION", 12):
            values = self.clipped(values)
        if function := self.field("ACTIVATION", 0, 5):
            wide, shift = {4: (False, 0), 8: (True, 7), 9: (True, 0)}[function]
            values = scale(
                self.look_up(values, self.field("ACTIVATION", 5, 3) * 256, wide), 1, shift
            )
        if self.storage("OFM") == _CHAINED:
            self.chained[self["OFM_REGION"]] = values.astype(self.dtype("OFM")).astype(np.int64)
            return
        if backwards := self.field("OFM_PRECISION", 9, 2):
            values = np.flip(values, backwards - 1)
        self.store(values.transpose(_ORDERS[self.field("OFM_PRECISION", 11, 3)]))
