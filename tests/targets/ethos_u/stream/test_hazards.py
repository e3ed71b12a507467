"""Vela's waits order every shared access, and each of them is needed."""

from dataclasses import replace

import pytest

from tests.targets.ethos_u.stream.programs import TARGETS, compiled, edited, network
from tosaic.targets.ethos_u.stream import find_hazards
from tosaic.targets.ethos_u.stream.commands import CommandStream


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_velas_stream_passes(target):
    assert find_hazards(compiled(network, target)[1], target) == []


@pytest.mark.parametrize("wait", ["dma_wait", "kernel_wait"])
@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_a_stream_without_a_wait_fails(target, wait):
    _, npu = compiled(network, target)
    commands = CommandStream.decode(npu.command_stream, target.family).commands
    index = next(i for i, x in enumerate(commands[:-1]) if getattr(x, wait) is not None)
    broken = edited(npu, target, index, lambda command: replace(command, **{wait: None}))
    assert find_hazards(broken, target)[0].later == index
