"""`tosaic compile`"""

import warnings
from argparse import Namespace
from dataclasses import replace

from tosaic import api
from tosaic.cli.options import chosen_model, chosen_preprocessing, chosen_target
from tosaic.cli.ports import cameras, fed, port_types
from tosaic.cli.result import Result
from tosaic.data import Samples, Slot
from tosaic.errors import TosaicWarning
from tosaic.ir import FORWARD


def main(options: Namespace) -> Result:
    target = chosen_target(options)
    imported, preprocessing = chosen_model(options), chosen_preprocessing(options)
    slots = [Slot(x.name, x.shape, x.torch_dtype) for x in imported.interfaces[FORWARD].inputs]
    stated = cameras(options.camera, slots, preprocessing, target.board)
    calibration = None
    if options.calibration:
        calibration = Samples(
            options.calibration, [fed(x, stated.get(x.name)) for x in slots], preprocessing
        )
    program = api.compile(
        imported,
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
