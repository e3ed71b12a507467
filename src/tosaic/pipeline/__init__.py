"""The stages of a compile, in order."""

import warnings
from collections.abc import Iterable
from typing import Any

from tosaic.errors import TosaicWarning
from tosaic.frontend import Imported
from tosaic.pipeline.accuracy import give_types
from tosaic.pipeline.measurement import Reference
from tosaic.pipeline.options import Options
from tosaic.pipeline.ports import Boundary
from tosaic.pipeline.schedule import build
from tosaic.pipeline.summary import summarise
from tosaic.program import Program


def compile_imported(
    imported: Imported, calibration: Iterable[Any] | None, options: Options
) -> Program:
    boundary = Boundary.around(imported, options)
    typed = give_types(boundary, calibration, options)
    built = build(typed.graph, options)
    report = summarise(typed, built, options, Reference(boundary, typed.held).sqnr_db(built.graph))
    for message in report.warnings:
        warnings.warn(message, TosaicWarning, stacklevel=3)
    signature = boundary.signature(built.graph)
    recipe = typed.recipe.to_json() if typed.recipe else None
    return Program(built.tosa, signature, options.target, report, built.npu, recipe)
