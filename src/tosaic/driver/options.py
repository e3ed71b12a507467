"""What the user asks of a compile, checked once."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tosaic.choices import choose
from tosaic.errors import InvalidInput
from tosaic.ir import DType
from tosaic.ops.host import Cpu
from tosaic.ports.camera import Camera
from tosaic.ports.port_type import PortType
from tosaic.quantize import Settings
from tosaic.targets import Target
from tosaic.targets.backend import Goals

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_SECONDS = {"": 1, "s": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6}


@dataclass(frozen=True)
class Options:
    target: Target
    precision: str
    overrides: Mapping[str, str] = field(default_factory=dict)
    weight_bits: float | None = None
    layout: str = "contiguous"
    effort: str = "default"
    optimize: str = "speed"
    sram: int | None = None
    flash: int | None = None
    dram: int | None = None
    latency: float | None = None
    """In seconds."""
    min_sqnr_db: float | None = None
    metric: Callable[..., Any] | None = None
    min_metric: float | None = None
    recipe: str | os.PathLike[str] | None = None
    ports: Mapping[str, Camera | PortType] = field(default_factory=dict)
    cpu: Cpu | None = None
    """Set if the CPU may run steps."""
    on_cpu: tuple[str, ...] = ()
    verify: bool = True
    prefetch: bool = False
    unroll: bool = False
    dump: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.ports, Mapping):
            fix = 'give a dict, such as ports={"image": tosaic.Camera()}'
            raise InvalidInput("ports does not say which port each statement is about", fix)
        if board := self.target.board:
            names = "sram", "dram", "flash"
            vars(self).update({name: getattr(self, name) or getattr(board, name) for name in names})
        budgets = self.sram, self.dram, self.flash, self.latency
        if not self.target.has_estimates and (any(budgets) or self.optimize == "size"):
            raise InvalidInput(
                f"{self.target} has no memory plan, so it has no budget to meet",
                "choose an Ethos-U target, or leave out sram, dram, flash, latency and optimize",
            )
        if self.prefetch and not self.target.has_estimates:
            fix = "choose an Ethos-U target, or leave out prefetch"
            raise InvalidInput(f"{self.target} has no command stream to rewrite", fix)
        if self.prefetch and not self.verify:
            fix = "leave out either prefetch=True or verify=False"
            raise InvalidInput("a prefetching stream ships only once it is verified", fix)
        if (self.metric is None) != (self.min_metric is None):
            raise InvalidInput("metric and min_metric only work together", "give both or neither")
        floors = [x for x in (self.min_sqnr_db, self.min_metric) if x is not None]
        if not all(map(math.isfinite, floors)):
            raise InvalidInput("an accuracy floor must be a finite number", "give one such as 30")
        bits = self.weight_bits
        if bits is not None and not (isinstance(bits, int | float) and 3 <= bits <= 8):
            raise InvalidInput(f"weight_bits cannot be {bits!r}", "give a number from 3 to 8")
        decides = bool(floors or self.overrides or bits)
        if self.target.floating and (decides or self.recipe):
            raise InvalidInput(
                f"{self.target} computes in float32, so nothing is quantised",
                "leave out overrides, weight_bits, recipe and accuracy floors",
            )
        if self.recipe and decides:
            raise InvalidInput(
                "a recipe already fixes every layer's precision",
                "leave out either the recipe, or overrides, weight_bits and accuracy floors",
            )

    @property
    def settings(self) -> Settings:
        precision, small = DType[self.precision.upper()], self.optimize == "size"
        settings = Settings(self.target.name, self.layout, precision, self.overrides)
        return replace(settings, spare_sram=small, weight_bits=self.weight_bits)

    @property
    def goals(self) -> Goals:
        return Goals(self.optimize, self.effort, self.sram, self.dram, self.flash, self.latency)

    @property
    def has_floor(self) -> bool:
        return self.min_sqnr_db is not None or self.metric is not None


def precision_for(target: Target, precision: str | None) -> str:
    allowed = ["float32"] if target.floating else ["int8", "int16"]
    chosen = choose("precision", precision or allowed[0], ["int8", "int16", "float32"])
    if chosen not in allowed:
        raise InvalidInput(
            f"{target} does not compute in {chosen}", f"use precision {' or '.join(allowed)}"
        )
    return chosen


def cpu_for(fallback: str | None, on_cpu: object, capacity: int | None) -> Cpu | None:
    if fallback is not None:
        choose("fallback", fallback, ["cpu"])
    if capacity is not None and not (type(capacity) is int and capacity > 0):
        raise InvalidInput(f"capacity={capacity!r} is not a count", "give a number such as 300")
    if fallback or on_cpu:
        return Cpu(capacity)
    if capacity:
        raise InvalidInput("only the CPU makes selections with a capacity", 'add fallback="cpu"')
    return None


def byte_count(what: str, size: int | str | None) -> int | None:
    if size is None:
        return None
    match = re.fullmatch(r"\s*(\d+(?:_\d+)*\.?\d*)\s*([kmg]i?)?b?\s*", str(size).lower())
    count = int(float(match[1]) * _UNITS[match[2] or ""]) if match else 0
    if count <= 0:
        fix = 'give a number of bytes, or text such as "512KiB" or "2MB"'
        raise InvalidInput(f"{what}={size!r} is not a size", fix)
    return count


def seconds(latency: float | str | None) -> float | None:
    if latency is None:
        return None
    match = re.fullmatch(r"\s*(\d*\.?\d+(?:e-?\d+)?)\s*([muµ]?s)?\s*", str(latency).lower())
    if not (match and float(match[1])):
        fix = 'give a number of seconds, or text such as "20ms"'
        raise InvalidInput(f"latency={latency!r} is not a time", fix)
    return float(match[1]) * _SECONDS[match[2] or ""]
