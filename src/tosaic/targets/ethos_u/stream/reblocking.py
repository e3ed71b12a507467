"""Lets methods that apply one layer to different numbers of rows share its encoded weights.

Weights are encoded in the order in which blocks of output channels read them, and Vela gives a
layer deeper blocks when it has fewer rows. Here each use of a layer takes the shallowest of those
depths, with the weights that Vela encoded for it. That block is one that Vela's own search accepts
too, since its height and width stay, and a shallower block needs less of every buffer.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from tosaic.targets.ethos_u.stream.decoder import decode
from tosaic.targets.ethos_u.stream.editor import Instruction, assemble, disassemble
from tosaic.targets.ethos_u.stream.hardware import Hardware
from tosaic.targets.ethos_u.stream.memory import Memory
from tosaic.targets.ethos_u.stream.operations import CONSTANTS, Chained, Compute, Span, Weights
from tosaic.targets.ethos_u.stream.weight_order import WeightLayout
from tosaic.targets.ethos_u.stream.weights import WeightDecoder
from tosaic.targets.ethos_u.system import EthosU
from tosaic.targets.ethos_u.vela.compiler import NpuProgram


class _Encoding(NamedTuple):
    program: int
    weights: Weights
    layout: WeightLayout

    @property
    def size(self) -> int:
        return sum(span.size for span in self.weights.spans)


def share_encodings(
    programs: Sequence[NpuProgram], target: EthosU, least_saving: int
) -> list[NpuProgram]:
    """Prepares programs for `link`. They stay as they are unless this saves so many bytes."""
    hardware = Hardware.of(target)
    groups: dict[tuple[WeightLayout, bool], dict[_Encoding, None]] = defaultdict(dict)
    for index, npu in enumerate(programs):
        for operation in decode(npu.command_stream, hardware).operations:
            if isinstance(operation, Compute) and (x := _encoding(index, operation)):
                groups[replace(x.layout, block_depth=0), x.weights.fast][x] = None
    mixed = [list(g) for g in groups.values() if len({x.layout.block_depth for x in g}) > 1]
    if sum(x.size for group in mixed for x in group) < 2 * least_saving:
        return list(programs)
    with closing(WeightDecoder(hardware)) as decoder:
        adopted = dict(pair for group in mixed for pair in _adoptions(group, programs, decoder))
    if sum(x.size for x in adopted) < least_saving:
        return list(programs)
    return [_reblocked(i, programs, adopted, hardware) for i in range(len(programs))]


def _encoding(program: int, operation: Compute) -> _Encoding | None:
    """Of weights that are read in place, by an operation that has the accumulators to itself."""
    weights = operation.weights
    if not weights or weights.spans[0].region != CONSTANTS:
        return None
    if operation.initial or not operation.output:
        return None
    return _Encoding(program, weights, WeightLayout.of(operation))


def _adoptions(
    group: Sequence[_Encoding], programs: Sequence[NpuProgram], decoder: WeightDecoder
) -> Iterator[tuple[_Encoding, _Encoding]]:
    """Each encoding, with one of the same weights for shallower blocks."""
    shallowest: dict[bytes, _Encoding] = {}
    for x in sorted(group, key=lambda x: x.layout.block_depth):
        memory = Memory([np.frombuffer(programs[x.program].weights, np.uint8)], 0)
        digest = blake2b(decoder.load(memory, x.weights, x.layout).data).digest()
        other = shallowest.setdefault(digest, x)
        same_cores = all(
            bool(a.size) == bool(b.size)
            for a, b in zip(x.weights.spans, other.weights.spans, strict=True)
        )
        if same_cores and other.layout.block_depth < min(x.layout.block_depth, x.layout.outputs):
            yield x, other


def _reblocked(
    index: int,
    programs: Sequence[NpuProgram],
    adopted: dict[_Encoding, _Encoding],
    hardware: Hardware,
) -> NpuProgram:
    npu = programs[index]
    if all(x.program != index for x in adopted):
        return npu
    decoded, constants = decode(npu.command_stream, hardware), bytearray(npu.weights)
    instructions = disassemble(decoded)
    chains = list(_chains(instructions))
    for chain, following in zip(chains, [*chains[1:], []], strict=True):
        first = instructions[chain[0]]
        assert isinstance(first.operation, Compute)
        old = _encoding(index, first.operation)
        if not old or not (new := adopted.get(old)):
            continue
        moves = {}
        for span, source in zip(old.weights.spans, new.weights.spans, strict=True):
            moves[span] = source.at(CONSTANTS, len(constants))
            constants += programs[new.program].weights[source.start : source.stop]
        instructions[chain[0]] = _with_weights(first, moves)
        for i in chain:
            depth = new.layout.block_depth
            instructions[i] = instructions[i].setting("OFM_BLK_DEPTH_M1", depth - 1)
        for i in chain + following:  # Vela worked out their overlap for the other blocks.
            instructions[i] = instructions[i].setting("BLOCKDEP", 0)
    stream = assemble(instructions, decoded.stream)
    return replace(npu, command_stream=stream, weights=bytes(constants))


def _with_weights(instruction: Instruction, moves: dict[Span, Span]) -> Instruction:
    return instruction.moved(lambda name, span: moves[span] if "WEIGHT" in name else span)


def _chains(instructions: Sequence[Instruction]) -> Iterator[list[int]]:
    """The compute operations, in runs that pass blocks to each other inside the NPU."""
    chain = []
    for index, instruction in enumerate(instructions):
        if isinstance(instruction.operation, Compute):
            chain.append(index)
            if not isinstance(instruction.operation.output, Chained):
                yield chain
                chain = []
