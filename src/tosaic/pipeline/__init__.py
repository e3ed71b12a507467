"""The stages of a compile, in order."""

import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from tosaic import quantize
from tosaic.errors import InvalidInput, TosaicWarning
from tosaic.frontend import Imported
from tosaic.pipeline.options import Options
from tosaic.pipeline.ports import Boundary
from tosaic.pipeline.schedule import build
from tosaic.pipeline.summary import measure_sqnr, summarise
from tosaic.program import Program


def compile_imported(
    imported: Imported, calibration: Iterable[Any] | None, options: Options
) -> Program:
    target, state_count = options.target, len(imported.state)
    boundary = Boundary.around(imported, options)
    graph = quantize.keep_weight_scales(boundary.arranged.graph)
    stream = boundary.samples(calibration)

    held: Sequence[Sequence[Tensor]]
    diagnosis, recipe = quantize.Diagnosis((), {}), None
    if target.floating or options.recipe:
        held = [] if calibration is None else [next(stream)]
        recipe = _read_recipe(Path(options.recipe)) if options.recipe else None
    elif calibration is None and quantize.arrives_quantised(graph):
        held, graph = [], quantize.apply_given_scales(graph, state_count)
    else:
        statistics = quantize.calibrate(graph, stream, state_count)
        recipe = quantize.plan(graph, statistics, target, options.settings)
        diagnosis, held = quantize.diagnose(graph, recipe, statistics), statistics.held

    built = build(boundary.stored(quantize.apply(graph, recipe) if recipe else graph), options)
    report = summarise(graph, built, options, diagnosis, measure_sqnr(boundary, built.graph, held))
    for message in report.warnings:
        warnings.warn(message, TosaicWarning, stacklevel=3)
    signature = boundary.signature(built.graph)
    return Program(built.tosa, signature, target, report, built.npu, recipe and recipe.to_json())


def _read_recipe(path: Path) -> quantize.Recipe:
    path = path / "recipe.json" if path.is_dir() else path
    try:
        return quantize.Recipe.from_json(path.read_text("utf-8-sig"))
    except (OSError, UnicodeDecodeError) as error:
        fix = "give the recipe.json of a saved program, or its folder"
        raise InvalidInput(f"cannot read the recipe {path}: {error}", fix) from None
