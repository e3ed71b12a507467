"""What differs between the NPUs, as far as a stream's meaning depends on it. From Vela's source."""

from dataclasses import dataclass

from tosaic.targets.ethos_u.system import EthosU

OUTSTANDING_KERNELS = 2
"""Compute operations in flight. A further one is issued only when the oldest has finished."""
SCALE_BYTES = 10
"""Each output channel's bias, multiplier and shift (`EncodeBias32`)."""
SUBKERNEL = 8
"""A larger kernel is applied in parts of at most so many rows and columns."""
TABLE_BYTES = 2048
"""Of the NPU's own memory, for lookup tables."""


@dataclass(frozen=True)
class Hardware:
    family: str
    macs: int

    @classmethod
    def of(cls, target: EthosU) -> "Hardware":
        return cls(target.family, target.macs)

    @property
    def cores(self) -> int:
        """Each has its own weight decoder."""
        return min(max(self.macs // 256, 1), 4)

    @property
    def outstanding_transfers(self) -> int:
        """As OUTSTANDING_KERNELS, for DMA."""
        return {"u55": 1, "u65": 2, "u85": 4}[self.family]

    @property
    def table_address(self) -> int:
        """Ethos-U55 and U65 keep tables at the end of SHRAM. Ethos-U85 has a memory for them."""
        if self.family == "u85":
            return 0
        return {32: 16, 64: 16, 128: 24}.get(self.macs, 48) * 1024 - TABLE_BYTES

    @property
    def tables_share_buffers(self) -> bool:
        """With 16 KiB of SHRAM, an operation that needs no table works in the tables' banks."""
        return self.macs <= 64
