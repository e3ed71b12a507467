"""The one memory plan of a program: all that firmware must reserve for its methods.

One step runs at a time, so all of them share the arena and the cache. State lies apart, so that
firmware may lend the arena to another model between calls.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tosaic.errors import BackendError
from tosaic.ports.port import Port, State
from tosaic.program.executable import Executable, Method
from tosaic.targets import EthosU
from tosaic.targets.ethos_u.vela.compiler import ARENA_REGION, NpuProgram

ALIGNMENT = 16
"""Of every address that the NPU is given."""


@dataclass(frozen=True)
class Arena:
    """What a method needs of the arena, and where its inputs, outputs and state pass through it."""

    size: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class MemoryPlan:
    arenas: dict[str, Arena]
    """For each method."""
    cache_bytes: int
    state_bytes: int
    constant_bytes: int
    """Command streams, weights, and the initial values of state that does not start as one byte."""
    arena_in_sram: bool

    @property
    def arena_bytes(self) -> int:
        return max(arena.size for arena in self.arenas.values())

    @property
    def sram_bytes(self) -> int:
        return self.cache_bytes + (self.arena_bytes + self.state_bytes) * self.arena_in_sram

    @property
    def dram_bytes(self) -> int:
        return (self.arena_bytes + self.state_bytes) * (not self.arena_in_sram)


def plan_memory(executable: Executable) -> MemoryPlan | None:
    """None for a target whose runtime plans its own memory."""
    target, programs = executable.target, list(executable.npu_programs())
    if not (isinstance(target, EthosU) and programs):
        return None
    streams = sum(len(npu.command_stream) for npu in programs)
    weights = sum(map(len, {npu.weights for npu in programs}))
    initial = sum(stored_bytes(state) for state in executable.state if state.fill is None)
    return MemoryPlan(
        {name: _arena(executable, method) for name, method in executable.methods.items()},
        max(npu.fast_scratch_bytes for npu in programs),
        state_bytes(executable.state),
        streams + weights + initial,
        not target.dedicated_sram,
    )


def state_bytes(state: Sequence[State]) -> int:
    return sum(aligned(stored_bytes(slot)) for slot in state)


def stored_bytes(port: Port | State) -> int:
    return math.prod(port.device_shape) * np.dtype(port.dtype).itemsize


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def _arena(executable: Executable, method: Method) -> Arena:
    signature, step = method.signature, method.only_step
    assert step and step.npu
    inputs = signature.inputs + executable.slots(signature.reads)
    return _around(step.npu, inputs, signature.outputs + executable.slots(signature.writes))


def _around(
    npu: NpuProgram, inputs: Sequence[Port | State], outputs: Sequence[Port | State]
) -> Arena:
    """Vela's arena, and after it the inputs that nothing reads, which callers still write."""
    for port, place in zip([*inputs, *outputs], npu.inputs + npu.outputs, strict=True):
        if place and (place.region, place.size) != (ARENA_REGION, stored_bytes(port)):
            cause = f"Vela did not store {port.name} whole in the arena: {place}"
            raise BackendError(cause, "report this with the .tosa file")
    size, offsets = npu.scratch_bytes, []
    for port, place in zip(inputs, npu.inputs, strict=True):
        offsets.append(place.offset if place else size)
        size += 0 if place else aligned(stored_bytes(port))
    return Arena(size, tuple(offsets), tuple(place.offset for place in npu.outputs))
