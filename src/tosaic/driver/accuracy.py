"""Where a program's types come from: calibration, a recipe, or the model itself."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tosaic import quantize
from tosaic.driver.budgets import plan_within_budgets
from tosaic.driver.floors import FloorSearch
from tosaic.driver.options import Options
from tosaic.driver.ports import Boundary
from tosaic.driver.trials import Trials
from tosaic.errors import InvalidInput
from tosaic.ir import Graph
from tosaic.quantize import Diagnosis, Recipe, Sample

_REPORTED_SAMPLES = 2
_REPORTED_FRAMES = 16
"""More, since a frame is small and the first of a stream is unlike the rest."""


@dataclass(frozen=True)
class Typed:
    graph: Graph
    """Ready to lower."""
    held: Sequence[Sample]
    """The samples on which to report its accuracy."""
    recipe: Recipe | None = None
    diagnosis: Diagnosis = field(default_factory=Diagnosis)


def give_types(boundary: Boundary, calibration: Iterable[Any] | None, options: Options) -> Typed:
    graph = quantize.keep_weight_scales(boundary.arranged.graph)
    stream, state_count = boundary.samples(calibration), len(boundary.imported.state)
    if options.target.floating or options.recipe:
        held: list[Sample] = [] if calibration is None else [next(stream)]
        recipe = _read_recipe(Path(options.recipe), options) if options.recipe else None
        graph = quantize.apply(graph, recipe).graph if recipe else graph
        return Typed(boundary.stored(graph), held, recipe)
    if calibration is None and quantize.arrives_quantised(graph):
        return Typed(boundary.stored(quantize.apply_given_scales(graph, state_count)), [])

    statistics = quantize.calibrate(graph, stream, state_count)
    trials, has_floor = Trials(statistics, boundary, options), options.min_sqnr_db is not None
    choice = (
        FloorSearch(trials).best() if has_floor or options.metric else plan_within_budgets(trials)
    )
    recipe = choice.plan.recipe
    held = statistics.few(_REPORTED_FRAMES if state_count else _REPORTED_SAMPLES)
    applied = quantize.apply(graph, recipe)
    found = quantize.diagnose(statistics, choice.plan, applied)
    diagnosis = replace(found, warnings=found.warnings + choice.warnings, notes=choice.notes)
    return Typed(boundary.stored(applied.graph), held, recipe, diagnosis)


def _read_recipe(path: Path, options: Options) -> Recipe:
    path = path / "recipe.json" if path.is_dir() else path
    try:
        recipe = Recipe.from_json(path.read_text("utf-8-sig"))
    except (OSError, UnicodeDecodeError) as error:
        fix = "give the recipe.json of a saved program, or its folder"
        raise InvalidInput(f"cannot read the recipe {path}: {error}", fix) from None
    for what, made_for, asked in (
        ("target", recipe.target, options.target.name),
        ("layout", recipe.layout, options.layout),
    ):
        if made_for != asked:
            raise InvalidInput(
                f"the recipe was made for the {what} {made_for}, not {asked}",
                f'use {what}="{made_for}", or compile with calibration data',
            )
    return recipe
