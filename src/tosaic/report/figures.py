"""What a compiled program costs and how accurate it is, in all and by module."""

import json
import math
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

from tosaic.errors import InvalidInput


@dataclass(frozen=True)
class Layer:
    """The figures of one of the user's modules."""

    module: str = ""
    module_type: str = ""
    source: str = ""
    precision: str = ""
    cycles: int = 0
    macs: int = 0
    sram_bytes: int = 0
    weight_bytes: int = 0
    sqnr_db: float | None = None
    """The signal-to-noise ratio of this module's own output, if it was measured."""
    error_share: float = 0.0
    """Its share of the noise in the model's output, from 0 to 1."""
    advice: str = ""


@dataclass(frozen=True, repr=False)
class Report:
    """The figures of a program. Cycles, time and memory are Vela's estimates, for NPUs only."""

    target: str = ""
    precision: str = ""
    cycles: int | None = None
    seconds: float | None = None
    macs: int | None = None
    sram_bytes: int | None = None
    flash_bytes: int | None = None
    sram_limit: int | None = None
    flash_limit: int | None = None
    sqnr_db: dict[str, float] = field(default_factory=dict)
    """Each output's signal-to-noise ratio against the float model; infinite if they are equal."""
    layers: tuple[Layer, ...] = ()
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    host_ops: tuple[str, ...] = ()

    def to_json(self) -> str:
        """Strict JSON, in which an infinite ratio is the string "Infinity"."""
        return strict_json(asdict(self), indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Reads what `to_json` wrote. Fields that another release added are skipped."""
        try:
            return cls(**_read_fields(cls, json.loads(text)))
        except (AttributeError, OverflowError, TypeError, ValueError) as error:
            raise InvalidInput(f"the report is damaged: {error}", "compile again") from error

    def to_html(self) -> str:
        """One page that needs no other file and no network."""
        from tosaic.report.page import as_page

        return as_page(self)

    def _repr_html_(self) -> str:
        from tosaic.report.page import as_notebook_cell

        return as_notebook_cell(self)

    def __str__(self) -> str:
        from tosaic.report.text import as_text

        return as_text(self)

    __repr__ = __str__


def strict_json(value: object, indent: int | None = None) -> str:
    """JSON that any parser reads: infinities and NaN become strings."""
    return json.dumps(_spell_non_finite(value), indent=indent, allow_nan=False)


def _spell_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _spell_non_finite(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_spell_non_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)  # The spelling that both Python and JavaScript read as a number.
    return value


_READERS: dict[object, Any] = {
    int | None: lambda value: None if value is None else int(value),
    float | None: lambda value: None if value is None else float(value),
    dict[str, float]: lambda values: {name: float(value) for name, value in values.items()},
    tuple[str, ...]: lambda values: tuple(map(str, values)),
    tuple[Layer, ...]: lambda values: tuple(Layer(**_read_fields(Layer, v)) for v in values),
}


def _read_fields(kind: type[Report | Layer], saved: dict[str, Any]) -> dict[str, Any]:
    readers = {field.name: _READERS.get(field.type, field.type) for field in fields(kind)}
    return {name: readers[name](value) for name, value in saved.items() if name in readers}
