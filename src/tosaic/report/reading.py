"""How figures are worded and ranked, so that the terminal and the page agree."""

import math
from dataclasses import dataclass

from tosaic.report.figures import Figures, Layer

NOT_MEASURED = "–"


def size(count: int) -> str:
    for unit, step in (("MiB", 2**20), ("KiB", 2**10)):
        if count >= step:
            return f"{count / step:,.1f} {unit}"
    return f"{count} B"


def duration(seconds: float) -> str:
    for unit, step in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= step:
            return f"{seconds / step:,.2f} {unit}"
    return f"{seconds * 1e6:.1f} µs"


def decibels(ratio: float | None) -> str:
    if ratio is None or math.isnan(ratio):
        return NOT_MEASURED
    return "exact" if ratio == math.inf else f"{ratio:.1f} dB"


def layer_name(layer: Layer) -> str:
    return layer.module or "(the model)"


def worst_first(layers: tuple[Layer, ...]) -> list[int]:
    """Positions in `layers`: those that lose the most accuracy, and among equals the slowest."""
    return sorted(range(len(layers)), key=lambda i: (-layers[i].error_share, -layers[i].cycles))


@dataclass(frozen=True)
class Memory:
    name: str
    used: int
    limit: int | None

    @property
    def excess(self) -> int:
        return 0 if self.limit is None else max(0, self.used - self.limit)

    @property
    def remark(self) -> str:
        if self.limit is None:
            return ""
        verdict = f"{size(self.excess)} over" if self.excess else "fits in"
        return f"{verdict} {size(self.limit)}"


def memories(report: Figures) -> list[Memory]:
    rows = (
        ("SRAM", report.sram_bytes, report.sram_limit),
        ("DRAM", report.dram_bytes or None, report.dram_limit),
        ("Flash", report.flash_bytes, report.flash_limit),
    )
    return [Memory(name, used, limit) for name, used, limit in rows if used is not None]
