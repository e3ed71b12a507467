"""Editing a stream changes what was asked for, and nothing else."""

import pytest

from tests.targets.ethos_u.stream.programs import TARGETS, compiled, network
from tosaic.targets.ethos_u.stream.commands import CommandStream
from tosaic.targets.ethos_u.stream.decoder import decode
from tosaic.targets.ethos_u.stream.editor import assemble, disassemble
from tosaic.targets.ethos_u.stream.hardware import Hardware


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_an_unedited_stream_keeps_its_commands(target):
    _, npu = compiled(network, target)
    decoded = decode(npu.command_stream, Hardware.of(target))
    again = assemble(disassemble(decoded), decoded.stream)
    assert CommandStream.decode(again, target.family) == decoded.stream
