"""The stages of a compile, in order. Each takes what the ones before it gave."""

import warnings
from collections.abc import Iterable
from typing import Any

from tosaic.compiled import Program
from tosaic.driver.boundary import Boundary
from tosaic.driver.budgets import check_budgets
from tosaic.driver.candidate import Context
from tosaic.driver.dump import Dump
from tosaic.driver.options import Options
from tosaic.driver.placement import absorb_moves, place, unroll_loops
from tosaic.driver.port_requests import constrain_ports, resolve_ports
from tosaic.driver.prefetching import prefetch
from tosaic.driver.selection import select
from tosaic.driver.summary import summarise
from tosaic.driver.timelines import with_timelines
from tosaic.driver.verification import verify_and_link
from tosaic.errors import TosaicWarning
from tosaic.importers import Imported
from tosaic.ir import Module
from tosaic.passes import lay_out, legalize, simplify
from tosaic.quantize import drop_unstorable_scales
from tosaic.targets.backends import backend_for


def compile_imported(
    imported: Imported, calibration: Iterable[Any] | None, options: Options
) -> Program:
    backend, dump = backend_for(options.target), Dump(options.dump)
    ports = resolve_ports(imported, options)

    # In float, and free of data.
    module = dump("imported", constrain_ports(imported.module, ports, options))
    module = unroll_loops(module, options)
    module = dump("simplified", simplify(module, options.target.floating))
    if options.cpu:
        module = dump("placed", place(module, backend, options))
    requests = {name: each.layout for name, each in ports.items()}
    module, layouts = lay_out(module, requests, backend.legalization.permuting)
    module = legalize(dump("laid-out", absorb_moves(module)), backend.legalization)
    module = dump("legalised", drop_unstorable_scales(module))

    # A search for a budget or a floor runs the later stages on each of its candidates.
    context = Context(module, Boundary(imported, ports, layouts), backend, options)
    selection = select(context, calibration)
    candidate = selection.candidate
    dump("quantised", candidate.typed)

    built = candidate.built(options.effort)
    dump("lowered", Module({name: x.graph for name, x in built.items()}, module.state))
    shipped = prefetch(candidate, verify_and_link(candidate, built))
    executable = candidate.executable(shipped)

    report = with_timelines(summarise(selection, shipped, executable), backend, shipped)
    check_budgets(report)
    for message in report.warnings:
        warnings.warn(message, TosaicWarning, stacklevel=3)
    return Program(executable, report, selection.recipe.to_json() if selection.recipe else None)
