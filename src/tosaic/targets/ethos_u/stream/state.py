"""Moves a stream's state out of the arena, into a region of its own where it stays between calls.

Vela knows nothing of state: a slot is one more input and one more output, each somewhere in the
arena. Here the operands that read the old value, and those that write the new one, are pointed at
the slot itself. Only addresses change. The rest of the arena is then packed, to close the gaps.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tosaic.targets.ethos_u.stream.dataflow import Access, Web, find_webs, joined
from tosaic.targets.ethos_u.stream.decoder import decode
from tosaic.targets.ethos_u.stream.editor import Instruction, assemble, disassemble
from tosaic.targets.ethos_u.stream.emulator import Emulator
from tosaic.targets.ethos_u.stream.errors import NotModelled
from tosaic.targets.ethos_u.stream.hardware import ALIGNMENT, Hardware
from tosaic.targets.ethos_u.stream.hazards import find_hazards
from tosaic.targets.ethos_u.stream.memory import noise
from tosaic.targets.ethos_u.stream.operations import ARENA, Compute, Span
from tosaic.targets.ethos_u.system import EthosU
from tosaic.targets.ethos_u.vela.compiler import NpuProgram, Placement

STATE = 3
"""The region. It is not the arena, which firmware may lend to another model between calls."""

_Slots = tuple[tuple[int, int], ...]


def relocate_state(
    npu: NpuProgram, target: EthosU, reads: Mapping[int, int], writes: Mapping[int, int]
) -> NpuProgram:
    """`reads` and `writes` give a slot's offset in the region, by the graph's input or output.

    A port of the result that is still in the arena must be copied: in before the call, or out
    after it. That is so of a new value that is written before the old one's last read.
    """
    if not (reads or writes):
        return npu
    return _relocated(npu, target, tuple(reads.items()), tuple(writes.items()))


def emulate_with_state(
    npu: NpuProgram, target: EthosU, inputs: Sequence[NDArray[Any]]
) -> list[bytes]:
    """As `emulate`, for what `relocate_state` gives."""
    places = [x for x in (*npu.inputs, *npu.outputs) if x and x.region == STATE]
    size = max((_rounded(x.offset + x.size) for x in places), default=0)
    working = map(noise, (npu.scratch_bytes, npu.fast_scratch_bytes, size))
    regions = [np.frombuffer(npu.weights, np.uint8), *working]
    for place, x in zip(npu.inputs, inputs, strict=True):
        if place:
            regions[place.region][place.offset :][: x.nbytes] = np.frombuffer(x.tobytes(), np.uint8)
    Emulator(target, regions).run(npu.command_stream)
    return [regions[y.region][y.offset :][: y.size].tobytes() for y in npu.outputs]


@lru_cache(maxsize=4)  # Budgets, the report and the bundle each ask for every method's.
def _relocated(npu: NpuProgram, target: EthosU, reads: _Slots, writes: _Slots) -> NpuProgram:
    hardware = Hardware.of(target)
    try:
        decoded = decode(npu.command_stream, hardware)
    except NotModelled:
        return npu
    instructions = disassemble(decoded)
    webs = find_webs(npu, instructions, hardware)
    resident = _resident(npu, instructions, webs, dict(reads), dict(writes))
    rest = [web for web in webs if web not in resident]
    size, shifts = min(_packed(rest), _unmoved(rest), key=lambda layout: layout[0])
    moves = {web: (ARENA, shifts[web]) for web in rest}
    moves |= {web: (STATE, shift) for web, shift in resident.items()}

    operands: list[dict[str, tuple[int, int]]] = [{} for _ in instructions]
    inputs, outputs = list(npu.inputs), list(npu.outputs)
    for web, (region, shift) in moves.items():
        for access in web.reads + web.writes:
            operands[access.instruction] |= dict.fromkeys(access.registers, (region, shift))
        for ports, positions in ((inputs, web.inputs), (outputs, web.outputs)):
            for position in positions:
                place = ports[position]
                assert place
                ports[position] = Placement(region, place.offset + shift, place.size)
    result = replace(
        npu,
        command_stream=assemble(map(_moved, instructions, operands), decoded.stream),
        scratch_bytes=size,
        inputs=tuple(inputs),
        outputs=tuple(outputs),
    )
    return npu if find_hazards(result, target) else result


def _moved(instruction: Instruction, moves: Mapping[str, tuple[int, int]]) -> Instruction:
    def place(name: str, span: Span) -> Span:
        region, shift = moves.get(name, (span.region, 0))
        return span.at(region, span.start + shift)

    return instruction.moved(place)


def _resident(
    npu: NpuProgram,
    instructions: Sequence[Instruction],
    webs: Sequence[Web],
    reads: Mapping[int, int],
    writes: Mapping[int, int],
) -> dict[Web, int]:
    """The webs that can lie in their slots, and how far each moves."""
    shifts: dict[Web, int] = {}
    for web in webs:
        ports = [(npu.inputs[i], reads.get(i)) for i in web.inputs]
        ports += [(npu.outputs[i], writes.get(i)) for i in web.outputs]
        if len(set(ports)) != 1:  # It holds no port, or two that must not be one.
            continue
        place, slot = ports[0]
        if place and slot is not None and (web.outputs or not web.writes):
            stop = place.offset + _rounded(place.size)
            inside = place.offset == web.span.start and web.span.stop <= stop
            if inside and (slot - place.offset) % ALIGNMENT == 0:
                shifts[web] = slot - place.offset

    old = {web.span.start + shift: web for web, shift in shifts.items() if web.inputs}
    for new in [web for web in shifts if not web.inputs]:
        if (earlier := old.get(new.span.start + shifts[new])) and not all(
            _in_order(read, shifts[earlier], write, shifts[new], instructions)
            for read in earlier.reads + earlier.writes
            for write in new.writes
        ):
            del shifts[new]
    return shifts


def _in_order(
    read: Access,
    read_shift: int,
    write: Access,
    write_shift: int,
    instructions: Sequence[Instruction],
) -> bool:
    """Whether the read still sees the old value, once both lie in the slot."""
    source = read.span.at(STATE, read.span.start + read_shift)
    destination = write.span.at(STATE, write.span.start + write_shift)
    if read_shift == write_shift or not source.overlaps(destination):  # They meet as they did.
        return True
    if read.lifetime.precedes(write.lifetime):
        return True
    x, y = read.feature_map, write.feature_map
    if not (x and y and read.lifetime == write.lifetime):
        return False
    # One kernel does both. Vela too lets a kernel overwrite the very elements that it has read.
    links = [step.operation for step in instructions[read.instruction : write.instruction + 1]]
    return (
        source == destination
        and len(x.tiles) == len(y.tiles) == 1
        and (x.shape, x.strides, x.bricks) == (y.shape, y.strides, y.bricks)
        and x.dtype.itemsize == y.dtype.itemsize
        and all(isinstance(link, Compute) and _is_elementwise(link) for link in links)
    )


def _is_elementwise(operation: Compute) -> bool:
    reorders = operation.reversed_axis is not None or operation.order != (0, 1, 2)
    return not (operation.window or operation.sampling or reorders)


def _unmoved(webs: Sequence[Web]) -> tuple[int, dict[Web, int]]:
    return _rounded(max((web.span.stop for web in webs), default=0)), dict.fromkeys(webs, 0)


def _packed(webs: Sequence[Web]) -> tuple[int, dict[Web, int]]:
    """The arena's size and each web's shift: the largest first, each in the lowest gap it fits."""
    groups = sorted(_entangled(webs).items(), key=lambda pair: -pair[0].span.size)
    lifetimes = _lifetimes([whole for whole, _ in groups])
    starts, stops = np.zeros((2, len(groups)), np.int64)
    shifts: dict[Web, int] = {}
    for i, (whole, members) in enumerate(groups):
        origin = whole.span.start // ALIGNMENT * ALIGNMENT
        size, start = _rounded(whole.span.stop) - origin, 0
        others = np.flatnonzero(_meet(lifetimes[:, :i], whole))
        for low, high in sorted(zip(starts[others].tolist(), stops[others].tolist(), strict=True)):
            if start + size <= low:
                break
            start = max(start, high)
        starts[i], stops[i] = start, start + size
        shifts |= dict.fromkeys(members, start - origin)
    return int(stops.max(initial=0)), shifts


def _entangled(webs: Sequence[Web]) -> dict[Web, list[Web]]:
    """Webs that Vela laid over each other while both live, as for work in place, move as one."""
    lifetimes = _lifetimes(webs)
    _, starts, stops = np.array([web.span for web in webs], np.int64).reshape(-1, 3).T
    labels = np.arange(len(webs))
    for web in webs:
        touching = _meet(lifetimes, web) & (starts < web.span.stop) & (web.span.start < stops)
        if len(found := np.unique(labels[touching])) > 1:
            labels[np.isin(labels, found)] = found[0]
    groups: dict[int, list[Web]] = {}
    for label, web in zip(labels.tolist(), webs, strict=True):
        groups.setdefault(label, []).append(web)
    return {joined(members): members for members in groups.values()}


def _lifetimes(webs: Sequence[Web]) -> NDArray[np.int64]:
    return np.array([web.lifetime for web in webs], np.int64).reshape(-1, 4).T.copy()


def _meet(lifetimes: NDArray[np.int64], web: Web) -> NDArray[np.bool_]:
    """`Lifetime.precedes` for many at once: whether neither of each pair precedes the other."""
    (first, first_transfer, last, drained), own = lifetimes, web.lifetime
    before = (last < own.first) & (drained < own.first_transfer)
    after = (own.last < first) & (own.drained < first_transfer)
    meet: NDArray[np.bool_] = ~(before | after)
    return meet


def _rounded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
