"""Ethos-U55 and U65."""

import numpy as np

from tests.npu import weights
from tests.npu.machine import Machine, scale, signed

_ROUNDINGS = ("double", "to zero", "natural")
_MUL, _ADD, _SUB, _MIN, _MAX = range(5)
_TABLE_BANK = {32: 14, 64: 14, 128: 22, 256: 46, 512: 46}
"""Tables take the last two KiB of the NPU's own memory."""


class U55(Machine):
    @property
    def cores(self):
        return 1 + self["PARALLEL_MODE"]

    def dma_start(self, _):
        source, sink = (
            self.bytes(self.dma_region(f"{end}_REGION"), self[end], self["DMA0_LEN"])
            for end in ("DMA0_SRC", "DMA0_DST")
        )
        assert not self.field("DMA0_DST_REGION", 9, 2)
        sink[:] = source

    def weights(self, shape, depthwise):
        result = np.zeros(shape, np.int64)
        for core in range(min(self.cores, shape[0])):
            share = result[core :: self.cores]
            order = weights.u55_order(
                share.shape,
                (self["OFM_BLK_DEPTH"] + self.cores - 1 - core) // self.cores,
                4 if self.macs == 32 else 8,
                self.dilations,
                8 * self.dtype("IFM").itemsize,
                depthwise,
                self.field("KERNEL_STRIDE", 2),
            )
            share[:] = weights.place(share.shape, order, weights.decode(self.weight_stream(core)))
        return result

    def pool(self, mode):
        if mode == 2:
            return self.finish(self.windows(self["IFM_DEPTH"]).data.sum((2, 3, 4))[..., None])
        x = self.windows(self.shape[2])
        if mode == 0:
            return self.activate(x.max((3, 4)).data)
        total = x.data.sum((3, 4))
        if x.mask.any():  # With padding, the NPU divides by the count itself.
            count = x.count((3, 4))
            return self.activate(np.sign(total) * ((2 * abs(total) + count) // (2 * count)))
        return self.finish(total)

    def elementwise(self, mode):
        a = self.load("IFM", self.shape) - self.zero_point("IFM")
        if self.field("IFM2_BROADCAST", 7):
            b = np.array(signed(self["IFM2_SCALAR"], 16))
        else:
            b = self.load("IFM2", self.broadcast_shape("IFM2_BROADCAST"))
        b = b - self.zero_point("IFM2")
        a, b = (b, a) if self.field("IFM2_BROADCAST", 6) else (a, b)
        if mode in (_MIN, _MAX):
            return self.activate((np.minimum if mode == _MIN else np.maximum)(a, b))
        if mode != _MUL:
            a, b = self._aligned(a, b)
        return self.scale_and_activate(
            {_MUL: np.multiply, _ADD: np.add, _SUB: np.subtract}[mode](a, b)
        )

    def _aligned(self, *operands):
        """Both by a 16-bit factor, or one by a fraction and the other by a fixed shift."""
        if not (chosen := self.field("IFM_PRECISION", 8, 2)):
            return [
                x * (self[f"OP{k}_SCALE"] & 0xFFFF) for x, k in zip(operands, "AB", strict=True)
            ]
        rounding = _ROUNDINGS[self.field("IFM_PRECISION", 14, 2)]
        fraction = self["OPA_SCALE"], self.field("OPA_SCALE", 0, 6), rounding
        shift = {1: 19, 2: 14}[self.dtype("IFM").itemsize]
        return [
            scale(x, *fraction) if i == chosen else x << shift for i, x in enumerate(operands, 1)
        ]

    def finish(self, total):
        self.scale_and_activate(signed(total, 40 if self["ACC_FORMAT"] == 1 else 32))

    def scale_and_activate(self, total):
        bias, multiplier, shift = 0, self["OFM_SCALE"], self.field("OFM_SCALE", 0, 6)
        if not self.field("OFM_PRECISION", 8):
            records = np.zeros(self.shape[2], object)
            for core in range(min(self.cores, len(records))):
                share = records[core :: self.cores]
                share[:] = self.scale_records(f"SCALE{core or ''}", len(share))
            bias, multiplier, shift = signed(records, 40), records >> 40 & 0xFFFFFFFF, records >> 72
        rounding = _ROUNDINGS[self.field("OFM_PRECISION", 14, 2)]
        self.activate(scale(total + bias, multiplier, shift, rounding))

    def activate(self, values):
        values, size = values + self.zero_point("OFM"), self.dtype("OFM").itemsize
        if size <= 2 or self.field("ACTIVATION", 12, 3):
            values = self.clipped(values)
        if function := self.field("ACTIVATION", 0, 5):
            assert function >= 16
            start = _TABLE_BANK[self.macs] * 1024 + (function - 16) * 256
            values = self.look_up(values, start, size == 2)
            values = scale(values, 1, 7) if size == 2 else values
        self.store(values)
