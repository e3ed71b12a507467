"""A command stream's bytes to its operations."""

from dataclasses import dataclass
from functools import lru_cache

from tosaic.targets.ethos_u.stream import u55, u85
from tosaic.targets.ethos_u.stream.commands import CommandStream
from tosaic.targets.ethos_u.stream.hardware import Hardware
from tosaic.targets.ethos_u.stream.operations import Operation
from tosaic.targets.ethos_u.stream.registers import Opcode


@dataclass(frozen=True)
class Decoded:
    stream: CommandStream
    operations: tuple[Operation, ...]
    """One for each command but the last, which is STOP."""


@lru_cache(maxsize=2)  # A compile verifies, times and rewrites the same stream.
def decode(data: bytes, hardware: Hardware) -> Decoded:
    stream = CommandStream.decode(data, hardware.family)
    family = u85 if hardware.family == "u85" else u55
    operations = tuple(
        family.transfer(registers)
        if command.opcode is Opcode.DMA_START
        else family.compute(command, registers, hardware)
        for command, registers in stream.with_registers()
        if command.opcode is not Opcode.STOP
    )
    return Decoded(stream, operations)
