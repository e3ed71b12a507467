"""The one memory plan of a program: all that firmware must reserve for its methods.

One step runs at a time, so all of them share the arena and the cache. State lies apart, so that
firmware may lend the arena to another model between calls.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from tosaic.errors import BackendError
from tosaic.ports.port import Port, State
from tosaic.program.executable import Executable, Method
from tosaic.targets import EthosU
from tosaic.targets.ethos_u.stream.state import STATE, relocate_state
from tosaic.targets.ethos_u.vela.compiler import ARENA_REGION, NpuProgram

ALIGNMENT = 16
"""Of every address that the NPU is given."""
CACHE_LINE = 32
"""Of Cortex-M55 and M85. The driver cleans and invalidates whole lines around each region."""


@dataclass(frozen=True)
class Arena:
    """What a method needs of the arena, and where its inputs, outputs and state pass through it."""

    npu: NpuProgram
    size: int
    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]
    """None for a slot of state that the stream reaches in the state's own region."""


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
        return aligned(max(arena.size for arena in self.arenas.values()), CACHE_LINE)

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
    arenas = {name: _arena(executable, x, target) for name, x in executable.methods.items()}
    streams = sum(len(arena.npu.command_stream) for arena in arenas.values())
    weights = sum(map(len, {npu.weights for npu in programs}))
    initial = sum(stored_bytes(state) for state in executable.state if state.fill is None)
    return MemoryPlan(
        arenas,
        aligned(max(npu.fast_scratch_bytes for npu in programs), CACHE_LINE),
        state_bytes(executable.state),
        streams + weights + initial,
        not target.dedicated_sram,
    )


def state_bytes(state: Sequence[State]) -> int:
    return aligned(sum(aligned(stored_bytes(slot)) for slot in state), CACHE_LINE)


def slot_offsets(state: Sequence[State]) -> dict[str, int]:
    """Within the state's region, by name."""
    offsets = accumulate((aligned(stored_bytes(slot)) for slot in state), initial=0)
    return {slot.name: offset for slot, offset in zip(state, offsets, strict=False)}


def stored_bytes(port: Port | State) -> int:
    return math.prod(port.device_shape) * np.dtype(port.dtype).itemsize


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def _arena(executable: Executable, method: Method, target: EthosU) -> Arena:
    signature, step, offsets = method.signature, method.only_step, slot_offsets(executable.state)
    assert step and step.npu
    reads = {i: offsets[x] for i, x in enumerate(signature.reads, len(signature.inputs))}
    writes = {i: offsets[x] for i, x in enumerate(signature.writes, len(signature.outputs))}
    npu = relocate_state(step.npu, target, reads, writes)
    inputs = signature.inputs + executable.slots(signature.reads)
    outputs = signature.outputs + executable.slots(signature.writes)
    for port, place in zip(inputs + outputs, step.npu.inputs + step.npu.outputs, strict=True):
        if place and (place.region, place.size) != (ARENA_REGION, stored_bytes(port)):
            cause = f"Vela did not store {port.name} whole in the arena: {place}"
            raise BackendError(cause, "report this with the .tosa file")
    size, given = with_unread_inputs(npu, signature.inputs)
    passing = [
        tuple(x.offset if x and x.region != STATE else None for x in places)
        for places in (npu.inputs[len(given) :], npu.outputs)
    ]
    return Arena(npu, size, given + passing[0], passing[1])


def with_unread_inputs(
    npu: NpuProgram, inputs: Sequence[Port | State]
) -> tuple[int, tuple[int, ...]]:
    """An arena's size and its first inputs' offsets. Callers write even the unread ones."""
    size, offsets = npu.scratch_bytes, []
    for port, place in zip(inputs, npu.inputs, strict=False):
        offsets.append(place.offset if place else size)
        size += 0 if place else aligned(stored_bytes(port))
    return size, tuple(offsets)
