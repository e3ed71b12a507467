"""Where accuracy is lost, and what to do about it."""

from dataclasses import dataclass

from tosaic.ir import Graph
from tosaic.quantize.recipe import Recipe
from tosaic.quantize.statistics import Statistics


@dataclass(frozen=True)
class Finding:
    """What the report's Layer says of one module's accuracy, under the same field names."""

    precision: str
    sqnr_db: float | None
    error_share: float
    advice: str


@dataclass(frozen=True)
class Diagnosis:
    warnings: tuple[str, ...]
    modules: dict[str, Finding]
    """By the module's path."""


def diagnose(graph: Graph, recipe: Recipe, statistics: Statistics) -> Diagnosis:
    return Diagnosis((), {})
