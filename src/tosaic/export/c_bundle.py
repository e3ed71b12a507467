"""C sources for bare metal, over Arm's Ethos-U core driver."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np
import torch
from numpy.typing import NDArray

from tosaic.export.deployment import Deployment
from tosaic.ports.port import Port, State
from tosaic.program.memory import aligned
from tosaic.tosa import deserialize, simulate

_CACHE_LINE = 32
"""Of Cortex-M55 and M85. The driver cleans and invalidates whole lines around the arenas."""
_TAKEN_NAMES = re.compile(
    r"ethosu.*|pmu_ethosu|std(align|arg|atomic|bool|def|int|io|lib|noreturn)|assert|complex|ctype"
    r"|errno|features|fenv|float|inttypes|limits|locale|math|newlib|setjmp|signal|strings?|time"
    r"|alloca|endian|malloc|memory|sched|threads|unistd|wchar"
)
"""A bundle so named would hide a system header, or clash with the driver."""


@dataclass(frozen=True)
class _CPort:
    name: str
    port: Port | State
    offset: int
    golden: NDArray[Any]
    """The self-test's value: an input's, an output's at each step, or state's initial one."""

    @property
    def type(self) -> str:
        return "uint8_t" if self.port.dtype == "bool" else f"{self.port.dtype}_t"

    @property
    def count(self) -> int:
        return math.prod(self.port.device_shape)

    @property
    def limits(self) -> Any:
        return np.iinfo(self.port.dtype)


def c_bundle(deployment: Deployment, name: str) -> dict[str, bytes]:
    """A header, a source, a self-test and a CMake file, by file name."""
    npu, arena = deployment.npu, deployment.arena
    name = _identifier(name)
    if _TAKEN_NAMES.fullmatch(name) or not name[:1].isalpha():
        name = f"model_{name}".rstrip("_")
    given, expected = _golden_run(deployment)
    inputs = _named(deployment.graph_inputs, arena.inputs, given)
    outputs = _named(deployment.graph_outputs, arena.outputs, expected)
    input_count, output_count = len(deployment.inputs), len(deployment.outputs)

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"values": _initialiser, "float": _float_literal}
    environment.globals |= {
        "name": name,
        "NAME": name.upper(),
        "target": deployment.target,
        "commands": np.frombuffer(npu.command_stream, np.uint8),
        "weights": np.frombuffer(npu.weights or b"\0", np.uint8),  # C has no empty arrays.
        "alignment": _CACHE_LINE,
        "arena_size": aligned(arena.size, _CACHE_LINE),
        "cache_size": aligned(npu.fast_scratch_bytes, _CACHE_LINE),
        "inputs": inputs[:input_count],
        "outputs": outputs[:output_count],
        "state": list(zip(inputs[input_count:], outputs[output_count:], strict=True)),
        "steps": len(expected[0]),
    }
    return {
        name + suffix: environment.get_template(f"model{suffix}.jinja").render().encode()
        for suffix in (".h", ".c", "_selftest.c", ".cmake")
    }


def _identifier(text: str) -> str:
    """Lower-case ASCII. Other letters become their code points, so that names stay distinct."""
    words = re.findall(r"[^\W_]+", text.lower())
    return "".join(c if c.isascii() else f"u{ord(c):x}" for c in "_".join(words))


def _named(
    ports: Sequence[Port | State], offsets: Sequence[int], golden: Sequence[NDArray[Any]]
) -> list[_CPort]:
    named: dict[str, _CPort] = {}
    for index, (port, offset, values) in enumerate(zip(ports, offsets, golden, strict=True)):
        name = _identifier(port.name) or str(index)
        while name in named:
            name = f"{name}_{index}"
        named[name] = _CPort(name, port, offset, values)
    return list(named.values())


def _golden_run(deployment: Deployment) -> tuple[list[NDArray[Any]], list[NDArray[Any]]]:
    """Seeded inputs, and the simulator's outputs. A second step shows whether state is kept."""
    random, graph = np.random.default_rng(0), deserialize(deployment.tosa)
    given = [port.test_value(random) for port in deployment.inputs]
    initial = state = [state.initial for state in deployment.state]
    steps = []
    for _ in range(2 if state else 1):
        steps.append(simulate(graph, given + state))
        state = steps[-1][len(deployment.outputs) :]
    expected = [
        torch.stack(values).numpy().astype(port.dtype)
        for port, *values in zip(deployment.graph_outputs, *steps, strict=True)
    ]
    return [x.numpy() for x in given + initial], expected


def _initialiser(values: NDArray[Any]) -> str:
    numbers = values.reshape(-1).astype(np.int64).tolist()
    per_line = 16 // values.itemsize
    lines = (numbers[start : start + per_line] for start in range(0, len(numbers), per_line))
    return "{\n" + "".join(f"    {str(line)[1:-1]},\n" for line in lines) + "}"


def _float_literal(value: float) -> str:
    return np.format_float_scientific(np.float32(value), trim="0") + "f"
