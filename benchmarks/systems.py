"""The NPU systems that every compiler is measured on, and Vela's estimates for them."""

import csv
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class System:
    """An NPU with one of the memory systems in Vela's own `Arm/vela.ini`."""

    npu: str
    system_config: str
    memory_mode: str
    macs_per_cycle: int
    weight_bytes_per_cycle: int  # The peak of the bus that the weights arrive on.

    def limit(self, macs: int, weight_bytes: int) -> int:
        """The cycles taken if the MAC array, or the weights' bus, never waits."""
        return max(macs // self.macs_per_cycle, weight_bytes // self.weight_bytes_per_cycle)

    def run_vela(self, model: Path, output_format: str) -> dict[str, int]:
        """Compile `model` with Vela's defaults, into its own folder, and return the estimates."""
        options = {
            "accelerator-config": self.npu,
            "config": "Arm/vela.ini",
            "system-config": self.system_config,
            "memory-mode": self.memory_mode,
            "output-format": output_format,
            "output-dir": model.parent,
        }
        flags = [f"--{name}={value}" for name, value in options.items()]
        vela = subprocess.run(
            [sys.executable, "-m", "ethosu.vela", model, *flags], capture_output=True, text=True
        )
        if vela.returncode:
            last_line = (vela.stdout + vela.stderr).strip().rpartition("\n")[2]
            raise RuntimeError(f"Vela exits with {vela.returncode}: {last_line}")
        summary = model.with_name(f"{model.stem}_summary_{self.system_config}.csv")
        (figures,) = csv.DictReader(summary.read_text().splitlines())
        return {
            "cycles": round(float(figures["cycles_total"])),
            "sram_bytes": round(1024 * float(figures["sram_memory_used"])),
        }


SYSTEMS = (
    System("ethos-u55-128", "Ethos_U55_High_End_Embedded", "Shared_Sram", 128, 1),
    System("ethos-u85-256", "Ethos_U85_SYS_DRAM_Mid", "Dedicated_Sram_384KB", 256, 12),
)
