"""`tosaic compile`"""

import warnings
from argparse import Namespace
from dataclasses import replace

import torch
from torch.export import ExportedProgram

from tosaic import api
from tosaic.cli.options import chosen_preprocessing, chosen_target
from tosaic.cli.ports import cameras, fed, port_types
from tosaic.cli.result import Result
from tosaic.data import Samples, Slot
from tosaic.errors import TosaicWarning
from tosaic.importers.torch import load_exported


def main(options: Namespace) -> Result:
    target = chosen_target(options)
    exported = load_exported(options.model)
    slots, preprocessing = _slots(exported), chosen_preprocessing(options)
    stated = cameras(options.camera, slots, preprocessing)
    calibration = None
    if options.calibration:
        calibration = Samples(
            options.calibration, [fed(x, stated.get(x.name)) for x in slots], preprocessing
        )
    program = api.compile(
        exported,
        target=target,
        calibration=calibration,
        precision=options.precision,
        overrides=dict(options.override),
        layout=options.layout,
        ports={**stated, **port_types(options.port)},
        effort=options.effort,
        optimize=options.optimize,
        sram=options.sram,
        dram=options.dram,
        flash=options.flash,
        latency=options.latency,
        min_sqnr_db=options.min_sqnr_db,
        recipe=options.recipe,
        split_outputs=options.split_outputs,
        fallback=options.fallback,
        verify=options.verify,
        dump=options.dump,
    )
    program.save(options.output)

    report = program.report
    # The shell prints warnings, each once, so the summary leaves them out.
    for message in report.warnings:
        warnings.warn(message, TosaicWarning, stacklevel=1)
    saved = f"Saved in {options.output}; {options.output / 'report.html'} has every layer."
    return Result(f"{replace(report, warnings=())}\n\n{saved}", report.as_dict())


def _slots(exported: ExportedProgram) -> list[Slot]:
    inputs = exported.graph_signature.user_inputs
    return [
        # int() would fix a dynamic size, and the compiler is to refuse it by name.
        Slot(
            node.name,
            tuple(n.node.hint if isinstance(n, torch.SymInt) else n for n in value.shape),
            value.dtype,
        )
        for node in exported.graph.find_nodes(op="placeholder")
        if node.name in inputs and isinstance(value := node.meta.get("val"), torch.Tensor)
    ]
