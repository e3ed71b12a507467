"""An Ethos-U NPU in a memory system, as a Vela configuration file describes it."""

import configparser
import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from importlib.resources import files
from pathlib import Path

from tosaic.choices import choose
from tosaic.errors import InvalidInput
from tosaic.targets.boards import PRESETS, Board
from tosaic.targets.target import Target

_U55 = ("Ethos_U55_High_End_Embedded", "Shared_Sram")
_U65 = ("Ethos_U65_High_End", "Dedicated_Sram_384KB")
_U85 = ("Ethos_U85_SYS_DRAM_Mid", "Dedicated_Sram_384KB")
USUAL_SYSTEMS = {
    **{f"ethos-u55-{macs}": _U55 for macs in (32, 64, 128, 256)},
    **{f"ethos-u65-{macs}": _U65 for macs in (256, 512)},
    **{f"ethos-u85-{macs}": _U85 for macs in (128, 256, 512, 1024)},
    "ethos-u85-2048": ("Ethos_U85_SYS_DRAM_High", "Dedicated_Sram_384KB"),
}
"""Each NPU, with its default system configuration and memory mode."""

_FIX_INI = "correct the file: Vela's own Arm/vela.ini shows the form"


def names_file(target: object) -> bool:
    """Whether a target is given as the path of a board's file."""
    return isinstance(target, os.PathLike) or str(target).lower().endswith(".ini")


@dataclass(frozen=True)
class EthosU(Target):
    """An NPU such as "ethos-u55-128", with the system around it.

    `name` may also be a board's name or the path of a board's .ini file, which is then `config`.

    `system_config` and `memory_mode` name sections of `config`, a Vela configuration file. They
    default to the usual ones for the NPU, or to the only ones that the file has. The default file
    is Vela's own Arm/vela.ini.
    """

    floating: bool = field(default=False, init=False, repr=False)
    family: str = field(init=False, repr=False)
    """One of "u55", "u65" and "u85"."""
    system_config: str | None = None
    memory_mode: str | None = None
    config: str | os.PathLike[str] | None = field(default=None, compare=False)
    ini: str = field(init=False, repr=False)
    """The configuration file's text, as it was when this target was made."""

    has_estimates = True

    def __post_init__(self) -> None:
        def settle(**values: object) -> None:
            for name, value in values.items():
                object.__setattr__(self, name, value)

        name = os.fspath(self.name) if names_file(self.name) else None
        name = name or choose("Ethos-U NPU", self.name, [*USUAL_SYSTEMS, *PRESETS])
        if name not in USUAL_SYSTEMS:
            if self.config is not None:
                fix = "leave out config, or name the NPU in place of the board"
                raise InvalidInput(f"{name} is a board, which has its own configuration", fix)
            settle(config=PRESETS.get(name, name))
        try:
            settle(ini=self._read_ini())
            settle(name=(name := self._npu(name)), family=name.split("-")[1])
            usual_system, usual_mode = USUAL_SYSTEMS[name]
            system = self.system_config or (self.board.system_config if self.board else None)
            mode = self.memory_mode or (self.board.memory_mode if self.board else None)
            settle(
                system_config=self._section("System_Config", system, usual_system),
                memory_mode=self._section("Memory_Mode", mode, usual_mode),
            )
            self._check_system()
        except InvalidInput:
            raise
        except OSError as error:
            cause = f"cannot read {self.config}: {error.strerror}"
            raise InvalidInput(cause, "give the path of a Vela configuration file") from None
        except (configparser.Error, ValueError, RecursionError) as error:
            cause = f"{self.config} is not a valid Vela configuration: {error}"
            raise InvalidInput(cause, _FIX_INI) from None

    @cached_property
    def board(self) -> Board | None:
        return Board.from_section(self._sections["Board"]) if "Board" in self._sections else None

    @property
    def system(self) -> dict[str, str | float]:
        return {
            **({"board": self.board.name} if self.board else {}),
            "clock_hz": self.clock_hz,
            "system_config": str(self.system_config),
            "memory_mode": str(self.memory_mode),
        }

    @property
    def executorch_backend(self) -> str:
        return "EthosUBackend"

    @property
    def macs(self) -> int:
        """Multiply-accumulates for each cycle, at int8."""
        return int(self.name.rpartition("-")[2])

    @cached_property
    def clock_hz(self) -> float:
        return float(self._system["core_clock"])

    @cached_property
    def weight_bytes_per_cycle(self) -> float:
        return self._bytes_per_cycle(self._memory("const"))

    @cached_property
    def activation_bytes_per_cycle(self) -> float:
        """Of the arena. With dedicated SRAM that is DRAM, and what fits the cache moves faster."""
        return self._bytes_per_cycle(self._memory("arena"))

    @cached_property
    def cache_bytes_per_cycle(self) -> float:
        return self._bytes_per_cycle(self._memory("cache"))

    def stream_rate(self, buffer_bytes: int) -> float:
        """Bytes a cycle from the weights' memory, for a reader with so many in flight."""
        latency = float(self._system.get(f"{self._memory('const')}_read_latency", 32))
        return min(self.weight_bytes_per_cycle, 0.8 * buffer_bytes / max(latency, 1))

    @cached_property
    def arena_cache_size(self) -> int | None:
        """The bytes of SRAM that the memory mode allows, if it sets a limit."""
        size = self._mode.get("arena_cache_size")
        return None if size is None else int(size)

    @property
    def dedicated_sram(self) -> bool:
        """Whether SRAM is a cache in front of an arena in other memory."""
        return self._memory("arena") != self._memory("cache")

    @property
    def weights_in_sram(self) -> bool:
        return self._memory("const") == "sram"

    def memory_settings(self, area: str) -> tuple[str, dict[str, str]]:
        """The memory that holds "const", "arena" or "cache": its name, and the file's figures."""
        prefix = f"{self._memory(area)}_"
        own = (key for key in self._system if key.startswith(prefix))
        return prefix[:-1], {key.removeprefix(prefix): self._system[key] for key in own}

    def axi_port(self, area: str) -> int:
        """The port to "const", "arena" or "cache": 0 is the SRAM port, and 1 the other."""
        return int(self._mode.get(f"{area}_mem_area", "Axi0").lower() == "axi1")

    def _read_ini(self) -> str:
        """A board that has no sections of some kind takes those of Vela's own file."""
        arm = (files("ethosu") / "config_files" / "Arm" / "vela.ini").read_text("utf-8")
        if self.config is None:
            return arm
        own = Path(self.config).expanduser().read_text("utf-8-sig")
        kinds = set(re.findall(r"(?m)^\s*\[(\w+)", own))
        sections = re.findall(r"(?ms)^(\[(\w+).*?)(?=^\[|\Z)", arm) if "Board" in kinds else []
        return "\n".join([own, *(text for text, kind in sections if kind not in kinds)])

    def _npu(self, name: str) -> str:
        if not self.board:
            if name not in USUAL_SYSTEMS:
                fix = "add one, as docs/boards.md shows, or name an NPU and give this as its config"
                raise InvalidInput(f"{self.config} has no [Board] section", fix)
            return name
        npu = choose("Ethos-U NPU", self.board.npu, USUAL_SYSTEMS)
        if name in USUAL_SYSTEMS and name != npu:
            cause = f"{self.config} describes a board whose NPU is {npu}, not {name}"
            raise InvalidInput(cause, "give that file as the target")
        return npu

    @cached_property
    def _sections(self) -> configparser.ConfigParser:
        parser = configparser.ConfigParser(interpolation=None)
        parser.read_string(self.ini, str(self.config))
        return parser

    def _section(self, kind: str, asked: str | None, usual: str) -> str:
        known = [s.partition(".")[2] for s in self._sections if s.startswith(f"{kind}.")]
        if not known:
            raise ValueError(f"it has no [{kind}.NAME] section")
        if asked is None and usual not in known and len(known) > 1:
            raise InvalidInput(
                f"{self.config} has several {kind} sections",
                f"set {kind.lower()} to one of {', '.join(known)}",
            )
        return choose(kind.lower(), asked or (usual if usual in known else known[0]), known)

    def _settings(self, section: str) -> dict[str, str]:
        own = dict(self._sections.items(section))
        return (self._settings(own["inherit"]) if "inherit" in own else {}) | own

    @cached_property
    def _system(self) -> dict[str, str]:
        return self._settings(f"System_Config.{self.system_config}")

    @cached_property
    def _mode(self) -> dict[str, str]:
        return self._settings(f"Memory_Mode.{self.memory_mode}")

    def _memory(self, area: str) -> str:
        return self._system.get(f"axi{self.axi_port(area)}_port", "Sram").lower()

    def _bytes_per_cycle(self, memory: str) -> float:
        bus_width = 8 if self.family == "u55" else 16
        ports = max(1, int(self._system.get(f"{memory}_ports_used", 1)))
        return bus_width * ports * float(self._system.get(f"{memory}_clock_scale", 1))

    def _check_system(self) -> None:
        if "core_clock" not in self._system:
            raise ValueError(f"{self.system_config} has no core_clock")
        for memory in map(self._memory, ("const", "arena", "cache")):
            if not any(key.startswith(f"{memory}_") for key in self._system):
                raise ValueError(f"{self.system_config} has no {memory}_clock_scale")
        rates = (self.clock_hz, self.weight_bytes_per_cycle, self.activation_bytes_per_cycle)
        if min(*rates, self.arena_cache_size or 1) <= 0:
            raise ValueError("clocks and sizes must be positive")
        if self._memory("arena") not in ("sram", "dram") or self._memory("cache") != "sram":
            raise InvalidInput(
                f"{self.memory_mode} would put activations in memory that {self.system_config} "
                "cannot write, or its cache outside SRAM",
                "use the memory mode Shared_Sram or Sram_Only, or a system that has DRAM",
            )
