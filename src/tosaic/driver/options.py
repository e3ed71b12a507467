"""What the user asks of a compile, checked once."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tosaic.choices import choose
from tosaic.driver.stated import PortType
from tosaic.errors import InvalidInput
from tosaic.ir import DType
from tosaic.ports.camera import Camera
from tosaic.quantize import Settings
from tosaic.targets import Target

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


@dataclass(frozen=True)
class Options:
    target: Target
    precision: str
    overrides: Mapping[str, str] = field(default_factory=dict)
    layout: str = "contiguous"
    effort: str = "default"
    optimize: str = "speed"
    sram: int | None = None
    flash: int | None = None
    min_sqnr_db: float | None = None
    metric: Callable[..., Any] | None = None
    min_metric: float | None = None
    recipe: str | os.PathLike[str] | None = None
    ports: Mapping[str, Camera | PortType] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.ports, Mapping):
            fix = 'give a dict, such as ports={"image": tosaic.Camera()}'
            raise InvalidInput("ports does not say which port each statement is about", fix)
        if not self.target.family and (self.sram or self.flash or self.optimize == "size"):
            raise InvalidInput(
                f"{self.target} has no memory plan, so it has no budget to meet",
                "choose an Ethos-U target, or leave out sram, flash and optimize",
            )
        if (self.metric is None) != (self.min_metric is None):
            raise InvalidInput("metric and min_metric only work together", "give both or neither")
        floors = [x for x in (self.min_sqnr_db, self.min_metric) if x is not None]
        if not all(map(math.isfinite, floors)):
            raise InvalidInput("an accuracy floor must be a finite number", "give one such as 30")
        decides = bool(floors or self.overrides)
        if self.target.floating and (decides or self.recipe):
            raise InvalidInput(
                f"{self.target} computes in float32, so nothing is quantised",
                "leave out overrides, recipe and accuracy floors",
            )
        if self.recipe and decides:
            raise InvalidInput(
                "a recipe already fixes every layer's precision",
                "leave out either the recipe, or the overrides and accuracy floors",
            )

    @property
    def settings(self) -> Settings:
        precision, small = DType[self.precision.upper()], self.optimize == "size"
        return Settings(precision, self.overrides, self.layout, spare_sram=small)


def precision_for(target: Target, precision: str | None) -> str:
    allowed = ["float32"] if target.floating else ["int8", "int16"]
    chosen = choose("precision", precision or allowed[0], ["int8", "int16", "float32"])
    if chosen not in allowed:
        raise InvalidInput(
            f"{target} does not compute in {chosen}", f"use precision {' or '.join(allowed)}"
        )
    return chosen


def byte_count(what: str, size: int | str | None) -> int | None:
    if size is None:
        return None
    match = re.fullmatch(r"\s*(\d[\d_]*\.?\d*)\s*([kmg]i?)?b?\s*", str(size).lower())
    count = int(float(match[1]) * _UNITS[match[2] or ""]) if match else 0
    if count <= 0:
        fix = 'give a number of bytes, or text such as "512KiB" or "2MB"'
        raise InvalidInput(f"{what}={size!r} is not a size", fix)
    return count
