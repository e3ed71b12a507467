"""Leaves to ExecuTorch's CPU kernels what neither the target nor our own C code can run."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch.export import ExportedProgram

from tosaic.compiled import Program
from tosaic.driver.options import Options
from tosaic.extras import import_extra
from tosaic.fallback.division import divide
from tosaic.fallback.source import Source
from tosaic.importers import Imported, Refused
from tosaic.importers.torch.tracing import hushed


def needs_executorch(imported: Imported) -> bool:
    """Whether the model has an operator for which tosaic has no C kernel either."""
    return any(isinstance(node.op, Refused) for node in imported.module.graph.nodes)


def compile_split(
    exported: ExportedProgram, calibration: Iterable[Any] | None, options: Options
) -> Program:
    with hushed():
        import_extra("executorch.exir", "executorch")
        from tosaic.fallback.assembly import assemble

        source = Source(exported)
    # The CPU's kernels take the plain order, so another would only move the transposes there.
    division = divide(source, calibration, replace(options, layout="contiguous"))
    return assemble(exported, source, division, options.target)
