"""A model of Ethos-U's cycles, fitted to Vela's estimates. It only has to rank lowerings.

As in Vela, an operation takes as long as the slowest of the units that work on it at once.
"""

import math
from dataclasses import dataclass
from typing import Literal

from tosaic.targets.ethos_u.system import EthosU

FULL_DEPTH = 16
"""Feature maps lie in bricks of this many channels. Thinner ones leave lanes and bursts empty."""
OPERATION = 300
"""The cycles that starting and finishing any operation take."""
_SCALE_BYTES = 10
"""Each output channel's bias and multiplier, which are read again for every block of pixels."""
_LEAST_MICROBLOCKS = 8
"""With fewer in a block, the multipliers wait for the weight decoder."""
_MOST_REREADS = 3
"""Windows make neighbouring blocks overlap, so an input is read up to so many times."""

Place = Literal["bricks", "rows", "arena"]
"""A feature map lies in bricks, unless it is reshaped. In the arena, it is in rows too."""


@dataclass(frozen=True)
class Convolution:
    height: int
    width: int
    outputs: int
    taps: int
    inputs: int
    """0 if depthwise."""
    bytes_each: int
    input_bytes: int
    source: Place = "bricks"
    destination: Place = "bricks"

    def cycles(self, npu: EthosU) -> float:
        stored = self.outputs * (self.taps * max(self.inputs, 1) + _SCALE_BYTES)
        busy = max(self._multiplying(npu), element_wise(npu, self._results), self._moving(npu))
        constants = max(stored / npu.stream_rate(2048), self._fetching_scales(npu))
        return max(busy, constants) + OPERATION

    @property
    def _results(self) -> int:
        return self.height * self.width * _up(self.outputs, 8)

    def _multiplying(self, npu: EthosU) -> float:
        depth = 8 if npu.macs <= 256 else 16
        pixels = max(npu.macs // 8 // depth, 1)
        microblocks = max(self.height * math.ceil(self.width / pixels), _LEAST_MICROBLOCKS)
        steps = _up(self.taps, 4) * math.ceil(max(self.inputs, 1) / 8)
        if self.inputs:
            steps = min(steps, self.taps * _up(self.inputs, 8 if npu.family == "u85" else 32) // 8)
        sparse = npu.family == "u85" and self.inputs in (1, 2)  # Half of each four lanes are zero.
        return (
            microblocks * math.ceil(self.outputs / depth) * steps * self.bytes_each / (1 + sparse)
        )

    def _moving(self, npu: EthosU) -> float:
        """A burst takes its time however little of it is used."""
        burst, rate = (64, 20.0) if npu.family == "u85" else (32, npu.cache_bytes_per_cycle)
        written = self._results * self.bytes_each * (1 if self.destination == "bricks" else 2)
        read = self.input_bytes * min(self.taps ** (1 / 3), _MOST_REREADS)
        read *= math.ceil(self.outputs / (16 if self.taps > 1 else 32)) if self.inputs else 1
        depth = self.inputs or self.outputs
        used = FULL_DEPTH if npu.family == "u85" else min(_up(depth, 8), 32)
        whole = self.source == "bricks" or depth * self.bytes_each == used
        if self.source == "arena" and npu.dedicated_sram:
            return read * (1 if whole else 128 / used) / npu.stream_rate(2048)
        return (read * (1 if whole else max(burst / used, 1)) + written) / rate

    def _fetching_scales(self, npu: EthosU) -> float:
        """Without a window, Vela prefers deep blocks, which leaves them few pixels."""
        if self.taps > 1 or not self.inputs or self.outputs <= FULL_DEPTH:
            blocks = math.ceil(self.height * self.width / (128 if self.inputs else 256))
        elif self.height == 1:
            blocks = math.ceil(self.width / 48)
        else:
            blocks = math.ceil(self.height / 8) * math.ceil(self.width / 8)
            blocks = blocks * 3 // 2 if self.inputs <= 32 and self.outputs > 64 else blocks
        return blocks * self.outputs * _SCALE_BYTES / npu.stream_rate(256)


def element_wise(npu: EthosU, elements: int) -> float:
    """The output unit's best, which a copy reaches too."""
    return elements * 64 / npu.macs


def reshaping(npu: EthosU, size: int, shared: bool) -> float:
    """A shared tensor is copied first. A large one may be written to DRAM, in thin bursts."""
    spills = npu.dedicated_sram and not stays_in_sram(npu, 4 * size)
    return element_wise(npu, size) * shared + size * spills


def staging(npu: EthosU, size: int, depth: int) -> float:
    """A copy from the arena into dedicated SRAM."""
    return size * (1.25 if depth in (8, 16) else 8) / npu.stream_rate(2048) + OPERATION


def pooling(npu: EthosU, elements: int, taps: int) -> float:
    return elements * max(taps, 4) * 32 / npu.macs + OPERATION


def stays_in_sram(npu: EthosU, size: int) -> bool:
    """Past this, Vela works in stripes, which a reshape or a concatenation would prevent."""
    return npu.arena_cache_size is None or size <= 0.9 * npu.arena_cache_size


def _up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
