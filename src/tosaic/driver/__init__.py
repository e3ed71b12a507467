"""The stages of a compile, in order."""

import warnings
from collections.abc import Iterable
from typing import Any

from tosaic.driver.accuracy import give_types
from tosaic.driver.measurement import Reference
from tosaic.driver.options import Options
from tosaic.driver.ports import Boundary
from tosaic.driver.summary import summarise
from tosaic.errors import TosaicWarning
from tosaic.importers.torch import Imported
from tosaic.program import Program
from tosaic.targets.ethos_u.autotuner import build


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
