"""Checks an imported module against the model that it came from, which is the judge.

Export records one call, and takes every Python value in it as fixed. So a model can export without
complaint and yet compute something else, most often from its second call on.
"""

import inspect
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import PurePath

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from tosaic.errors import Obstacle, TosaicWarning, Unsupported
from tosaic.importers.torch import eager
from tosaic.importers.torch.eager import Recording, Results
from tosaic.importers.torch.origins import is_library
from tosaic.importers.torch.traced import as_reals
from tosaic.importers.torch.training import warn_of_training_mode
from tosaic.ir import Call, Instance, Module, Node, Origin, evaluate

_TOLERANCE = 1e-4
"""A relative error of −80 dB, which is under the rounding of any 16-bit program."""
_ROUNDINGS = 16
"""The noise that stands for one operator's rounding, in units of the last place."""
_MARGIN = 10
"""An error is put down to rounding if it is within this factor of what such noise causes."""
_ANY_ORDER_OF_TIES = re.compile(r"aten\.(topk|sort|argsort|kthvalue|mode|median|nanmedian)\.")


def check_agreement(
    model: nn.Module, programs: Mapping[str, ExportedProgram], module: Module
) -> None:
    """Raises `Unsupported` if they differ by more than rounding, ties or dropout explain."""
    recording = eager.record(model, programs)
    if not recording.calls:
        _warn(
            f"the model raised {recording.error!r} on its example inputs, so the program could not "
            "be compared with it"
        )
        return
    actual = _run(module, recording.calls)
    if _first_difference(recording.results, actual):
        _explain(model, programs, module, recording, actual)
    if recording.changing:
        _warn(
            f"each call changes {_listed(recording.changing)}, and a program keeps no Python "
            f"values; that made no difference in {len(recording.calls)} calls, but if it would "
            "later, keep that state in a buffer"
        )
    if any(part.training for part in model.modules()):
        warn_of_training_mode(model, programs, _mode_matters(model, programs, recording))


def _explain(
    model: nn.Module,
    programs: Mapping[str, ExportedProgram],
    module: Module,
    recording: Recording,
    actual: Sequence[Results],
) -> None:
    """The exported graphs, on PyTorch's own kernels, tell a fault of tracing from one of import."""
    calls = [call for each in programs.values() for call in _calls(each)]
    rounding = _ROUNDINGS * max([_epsilon(x.meta.get("val")) for x in calls], default=0)
    exported = eager.replay(model, programs, recording.calls)
    if place := _first_difference(recording.results, exported, max(_TOLERANCE, rounding / 2)):
        raise Unsupported([_not_traced(model, module, recording, *place)])
    if recording.drew_random_numbers or any(_ANY_ORDER_OF_TIES.match(str(x.target)) for x in calls):
        return
    # The noise is tried with both signs, so that one of them crosses any threshold nearby.
    noisy = [_run(module, recording.calls, sign * rounding) for sign in (1, -1)]
    for i, (call, expected) in enumerate(zip(recording.calls, recording.results, strict=True)):
        for j, node in enumerate(module.functions[call.function].results):
            spread = max(_error(actual[i][j], each[i][j]) for each in noisy)
            if (error := _error(expected[j], actual[i][j])) > max(_TOLERANCE, _MARGIN * spread):
                cause = (
                    f"as imported, result {j} of {call.function}() differs from PyTorch's by "
                    f"{error:.2%} in call {i + 1}"
                )
                fix = (
                    "look for an integer past 32 bits, or a batch norm with training=True, on the "
                    "way to this line; if there is neither, report this with the model"
                )
                raise Unsupported([Obstacle(str(node.origin), node.origin.source, cause, fix)])


def _not_traced(model: nn.Module, module: Module, recording: Recording, i: int, j: int) -> Obstacle:
    name = recording.calls[i].function
    lost = [path for path in recording.changed if path not in module.state]
    results = module.functions[name].results
    origin = results[j].origin if j < len(results) else Origin()
    differs = f"in call {i + 1}, {name}() gives another result than its traced graph"
    if not lost:
        cause = f"{differs}, so it depends on something that torch.export does not record"
        fix = (
            "take out Python's random numbers, clocks, iterators, buffers that are views of one "
            "another, and code that runs only when it is not traced"
        )
    else:
        origin = _owner(model, lost[0]) or origin
        cause = f"{differs}: the model changes {_listed(lost)}, which a program cannot keep"
        fix = (
            "keep state in tensors of fixed shape, each declared with register_buffer in "
            "__init__, and choose with torch.where or index_copy_ where Python did"
        )
    return Obstacle(str(origin), origin.source, cause, fix)


def _owner(model: nn.Module, path: str) -> Origin | None:
    """The module that holds what is at `path`, and a line of its class that names it."""
    prefix, owner = max(
        (x for x in model.named_modules() if f"{path}.".startswith(f"{x[0]}.") or not x[0]),
        key=lambda x: len(x[0]),
    )
    name = path.removeprefix(prefix).strip(".").partition(".")[0]
    found = []
    for _, method in inspect.getmembers(type(owner), inspect.isfunction):
        file = method.__code__.co_filename
        if method.__name__ != "__init__" and not is_library(file):
            with suppress(OSError):
                lines, start = inspect.getsourcelines(method)
                found += [
                    f"{PurePath(file).name}:{number}    {line.strip()}"
                    for number, line in enumerate(lines, start)
                    if re.search(rf"\b{re.escape(name)}\b", line)
                ]
    write = rf"\b{re.escape(name)}(\.\w+\(|(\[.*\])? [-+*/]?= )"
    writes = [x for x in found if re.search(write, x)]
    return Origin(((prefix, type(owner).__name__),), next(iter(writes + found), ""))


def _mode_matters(
    model: nn.Module, programs: Mapping[str, ExportedProgram], recording: Recording
) -> bool:
    call = recording.calls[0]
    try:
        as_given = eager.call_as_given(model, programs[call.function], call)
    except Exception:
        return True  # It wants targets, say, or a larger batch.
    return _first_difference(recording.results[:1], [as_given]) is not None


def _run(module: Module, calls: Sequence[Call], noise: float = 0) -> list[Results]:
    generator = torch.Generator().manual_seed(0)

    def disturb(node: Node, x: Tensor) -> Tensor:
        if node.value is not None or not x.is_floating_point():
            return x
        size = x.abs().nan_to_num(0, 0) + 1e-3  # The constant parts zeros that are tied.
        return x + noise * size * torch.randn(x.shape, generator=generator)

    def execute(name: str, inputs: Sequence[Tensor]) -> Results:
        graph = module.functions[name]
        stored = [
            as_reals(x).to("cpu", port.dtype.storage)
            for port, x in zip(graph.inputs, inputs, strict=True)
        ]
        return evaluate(graph, stored, disturb if noise else None)

    instance = Instance(module, execute)
    return [instance(call) for call in calls]


def _first_difference(
    expected: Sequence[Results], actual: Sequence[Results], tolerance: float = _TOLERANCE
) -> tuple[int, int] | None:
    """The positions of the call and of its result."""
    for i, (wanted, got) in enumerate(zip(expected, actual, strict=True)):
        if len(wanted) != len(got):
            return i, 0
        for j, (x, y) in enumerate(zip(wanted, got, strict=True)):
            if _error(x, y) > tolerance:
                return i, j
    return None


def _error(expected: Tensor, actual: Tensor) -> float:
    """Relative, in the 2-norm. Where the model itself gives no number, anything agrees."""
    expected, actual = as_reals(expected), as_reals(actual)
    if expected.shape != actual.shape:
        return math.inf
    wanted, got = expected.cpu().double(), actual.cpu().double()
    error = (wanted - got).where(wanted.isfinite(), 0).norm().nan_to_num(math.inf, math.inf)
    return float(error / (wanted.nan_to_num(0, 0, 0).norm() + 1e-30))


def _calls(exported: ExportedProgram) -> Iterator[fx.Node]:
    for part in exported.graph_module.modules():
        if isinstance(part, fx.GraphModule):
            yield from part.graph.nodes


def _epsilon(x: object) -> float:
    """Of the coarser of a tensor's type and float32, in which the module computes."""
    real = isinstance(x, Tensor) and x.dtype in (torch.float16, torch.bfloat16)
    return torch.finfo(x.dtype if isinstance(x, Tensor) and real else torch.float32).eps


def _listed(paths: Sequence[str]) -> str:
    return ", ".join(paths[:3]) + f" and {len(paths) - 3} more" * (len(paths) > 3)


def _warn(message: str) -> None:
    warnings.warn(message, TosaicWarning, stacklevel=1)
