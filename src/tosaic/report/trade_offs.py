"""Several compiles of one model side by side, as a table and as plots."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tosaic.report import reading
from tosaic.report.figures import Figures
from tosaic.report.page import render
from tosaic.report.text import columns

BUDGETS: dict[str, Callable[[Any], str]] = {
    "sram": reading.size,
    "dram": reading.size,
    "flash": reading.size,
    "latency": reading.duration,
}
_SAME_COST, _SAME_DB, _SAME_TOP1 = 0.02, 0.5, 0.002
"""Smaller differences are within what the estimates and the samples can tell."""
_EXACT_DB = 120.0
"""Stands for an infinite ratio, and negated for no signal at all, on a plot."""
_MARGIN = 0.12
"""Of an axis, on each side of the points."""


@dataclass(frozen=True)
class Point:
    """One compile. If it failed, `error` says why and it has no figures."""

    target: str
    precision: str
    budgets: dict[str, float] = field(default_factory=dict)
    """In bytes or seconds."""
    cycles: int = 0
    seconds: float = 0.0
    sram_bytes: int = 0
    dram_bytes: int = 0
    flash_bytes: int = 0
    sqnr_db: float | None = None
    """Of the least accurate output."""
    top1: float | None = None
    best: bool = False
    """Whether no other is as good in time, every memory and accuracy, and better in one."""
    warnings: tuple[str, ...] = ()
    error: str = ""

    def measured(self, report: Figures) -> Self:
        figures = "cycles", "seconds", "sram_bytes", "dram_bytes", "flash_bytes"
        return replace(
            self,
            **{name: x for name in figures if (x := getattr(report, name))},
            precision=report.precision,
            sqnr_db=min(report.sqnr_db.values(), default=None),
            warnings=report.warnings,
        )

    @property
    def title(self) -> str:
        budgets = (f"{name} ≤ {BUDGETS[name](limit)}" for name, limit in self.budgets.items())
        return ", ".join(filter(None, (self.target, self.precision, *budgets)))


def with_best_marked(points: Sequence[Point]) -> tuple[Point, ...]:
    """Marks the Pareto front. Time, SRAM, DRAM, flash and accuracy count."""

    def beats(a: Point, b: Point) -> bool:
        costs = "seconds", "sram_bytes", "dram_bytes", "flash_bytes"
        gains = [
            math.log((getattr(b, x) or 1e-30) / (getattr(a, x) or 1e-30)) / _SAME_COST
            for x in costs
        ]
        gains.append((_accuracy(a) - _accuracy(b)) / (_SAME_DB if a.top1 is None else _SAME_TOP1))
        # The sum keeps near ties from beating each other in a circle.
        return min(gains) >= -1 and max(gains) > 1 and sum(gains) > 0

    compiled = [point for point in points if not point.error]
    return tuple(
        replace(b, best=not (b.error or any(beats(a, b) for a in compiled))) for b in points
    )


def _accuracy(point: Point) -> float:
    if point.top1 is not None:
        return point.top1
    return max(min(point.sqnr_db or 0.0, _EXACT_DB), -_EXACT_DB)


@dataclass(frozen=True)
class _Measure:
    title: str
    key: str
    spell: Callable[[Any], str]

    def label(self, point: Point) -> str:
        value = getattr(point, self.key)
        return reading.NOT_MEASURED if point.error or value is None else self.spell(value)


_TIME = _Measure("Time", "seconds", reading.duration)
_MEASURES = (
    _Measure("SRAM", "sram_bytes", reading.size),
    _Measure("DRAM", "dram_bytes", reading.size),
    _Measure("Flash", "flash_bytes", reading.size),
    _Measure("SQNR", "sqnr_db", reading.decibels),
    _Measure("Top-1", "top1", "{:.2%}".format),
)


def _known(points: Sequence[Point]) -> list[_Measure]:
    return [x for x in _MEASURES if any(getattr(point, x.key) for point in points)]


def as_text(points: Sequence[Point]) -> str:
    measures = [_TIME, *_known(points)]
    rows = [
        (
            f"{number:>2} {x.title}",
            *(m.label(x) for m in measures),
            "failed" if x.error else "best" * x.best,
        )
        for number, x in enumerate(points, 1)
    ]
    lines = columns([("", *(measure.title for measure in measures), ""), *rows])
    lines += ["", "Times are estimates. No other beats a best one without being worse in some way."]
    return "\n".join([*lines, *(f"{which}: {text}" for which, text in _remarks(points))])


def _remarks(points: Sequence[Point]) -> list[tuple[str, str]]:
    """Each error and warning once, with the numbers of the points that have it."""
    numbers: dict[str, list[str]] = {}
    for number, point in enumerate(points, 1):
        for text in filter(None, (point.error, *point.warnings)):
            numbers.setdefault(text, []).append(str(number))
    return [(", ".join(which), text) for text, which in numbers.items()]


class _Axis:
    """Places values from 0 to 1. Costs span factors, so they get a logarithmic scale."""

    def __init__(self, measure: _Measure, points: Sequence[Point]) -> None:
        self.measure, self._is_cost = measure, measure.key not in ("sqnr_db", "top1")
        scaled = [self._scaled(point) for point in points if self.has(point)]
        least_span = {"sqnr_db": 6.0, "top1": 0.02}.get(measure.key, 0.5)
        self._span = max(max(scaled) - min(scaled), least_span) / (1 - 2 * _MARGIN)
        self._middle = (max(scaled) + min(scaled)) / 2

    def has(self, point: Point) -> bool:
        value = getattr(point, self.measure.key)
        return not point.error and (bool(value) if self._is_cost else value is not None)

    def place(self, point: Point) -> float:
        return 0.5 + (self._scaled(point) - self._middle) / self._span

    def ticks(self) -> list[tuple[float, str]]:
        values = {at: self._middle + (at - 0.5) * self._span for at in (_MARGIN, 0.5, 1 - _MARGIN)}
        if self._is_cost:
            values = {
                at: math.exp(x) if self.measure is _TIME else round(math.exp(x))
                for at, x in values.items()
            }
        possible = {at: x for at, x in values.items() if self.measure.key != "top1" or 0 <= x <= 1}
        return [(at, self.measure.spell(x)) for at, x in possible.items()]

    def _scaled(self, point: Point) -> float:
        value: float = getattr(point, self.measure.key)
        return math.log(value) if self._is_cost else max(min(value, _EXACT_DB), -_EXACT_DB)


def as_page(model: str, points: Sequence[Point]) -> str:
    measures, timed = _known(points), any(point.seconds for point in points)
    return render(
        "trade_offs.html",
        model=model,
        points=points,
        measures=[_TIME, *measures],
        time=_Axis(_TIME, points) if timed else None,
        axes=[_Axis(measure, points) for measure in measures if timed],
        remarks=_remarks(points),
    )
