"""`tosaic evaluate`"""

import runpy
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tosaic.cli.options import chosen_files, chosen_model
from tosaic.cli.result import Result
from tosaic.compiled import load
from tosaic.errors import InvalidInput
from tosaic.questions import evaluate


def main(options: Namespace) -> Result:
    program, metric = load(options.program), options.metric and _metric(options.metric)
    files = chosen_files(options, program)
    if not options.input_shape and Path(options.model).suffix.lower() != ".pt2":
        ports = sorted(program.inputs, key=lambda port: port.index)
        options.input_shape = [(port.shape, port.torch_dtype) for port in ports]
    evaluation = evaluate(program, chosen_model(options), files, metric=metric)
    return Result(str(evaluation), evaluation.as_dict())


def _metric(flag: str) -> Callable[[Any, Any], float]:
    """What goes wrong in the user's own code is their input's fault, and no bug of tosaic's."""
    file, _, name = flag.rpartition(":")
    fix = "name a function that takes the outputs and the labels, as in --metric scores.py:f1"
    if not file:
        raise InvalidInput(f"--metric {flag} is not FILE:FUNCTION", fix)

    def guarded(work: Callable[[], Any]) -> Any:
        try:
            return work()
        except Exception as error:
            raise InvalidInput(f"--metric {flag} failed: {error!r}", fix) from error

    function = guarded(lambda: runpy.run_path(file)[name])
    return lambda outputs, labels: guarded(lambda: float(function(outputs, labels)))
