"""Leaves to ExecuTorch's CPU kernels the operators that a target cannot run."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch.export import ExportedProgram

from tosaic.driver.obstacles import find_obstacles
from tosaic.driver.options import Options
from tosaic.extras import import_extra
from tosaic.fallback.plan import plan
from tosaic.fallback.source import Source
from tosaic.importers.torch import import_graph
from tosaic.importers.torch.tracing import hushed
from tosaic.program import Program


def is_whole(exported: ExportedProgram, options: Options) -> bool:
    return not find_obstacles(import_graph(exported), options.target, options.precision)


def compile_split(
    exported: ExportedProgram, calibration: Iterable[Any] | None, options: Options
) -> Program:
    with hushed():
        import_extra("executorch.exir", "executorch")
        from tosaic.fallback.assembly import assemble

        source = Source(exported)
    # The CPU's kernels take the plain order, so another would only move the transposes there.
    planned = plan(source, calibration, replace(options, layout="contiguous"))
    return assemble(exported, source, planned, options.target)
