"""What every file format needs to know about a compiled model."""

import math
from dataclasses import dataclass

import numpy as np

from tosaic.errors import BackendError, InvalidInput
from tosaic.ports.port import Port, State
from tosaic.targets import Target
from tosaic.targets.ethos_u.vela.compiler import ARENA_REGION, NpuProgram

ALIGNMENT = 16
"""Of every address that the NPU is given."""


@dataclass(frozen=True)
class Arena:
    """Region 1 of the NPU, with the offset of each input and output of the TOSA graph."""

    size: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Deployment:
    tosa: bytes
    target: Target
    compiled: NpuProgram | None
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    state: tuple[State, ...]

    @property
    def graph_inputs(self) -> tuple[Port | State, ...]:
        return self.inputs + self.state

    @property
    def graph_outputs(self) -> tuple[Port | State, ...]:
        return self.outputs + self.state

    @property
    def npu(self) -> NpuProgram:
        if self.compiled is None:
            raise InvalidInput(
                f"this format holds an NPU's commands, and the program is for {self.target}",
                'compile for an Ethos-U target, such as "ethos-u55-128"',
            )
        return self.compiled

    @property
    def arena(self) -> Arena:
        """Vela's, and after it the inputs that nothing reads, which callers still write."""
        npu = self.npu
        ports = self.graph_inputs + self.graph_outputs
        for port, place in zip(ports, npu.inputs + npu.outputs, strict=True):
            if place and (place.region, place.size) != (ARENA_REGION, stored_bytes(port)):
                cause = f"Vela did not store {port.name} whole in the arena: {place}"
                raise BackendError(cause, "report this with the .tosa file")
        size, inputs = npu.scratch_bytes, []
        for port, place in zip(self.graph_inputs, npu.inputs, strict=True):
            inputs.append(place.offset if place else size)
            size += 0 if place else aligned(stored_bytes(port))
        return Arena(size, tuple(inputs), tuple(place.offset for place in npu.outputs))


def stored_bytes(port: Port | State) -> int:
    return math.prod(port.device_shape) * np.dtype(port.dtype).itemsize


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment
