"""Linked streams read one region of constants, and compute what they did."""

import pytest

from tests.targets.ethos_u.stream.programs import TARGETS, check, compiled, network
from tosaic.targets.ethos_u.stream import link


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_equal_layers_are_stored_once(target):
    graphs, programs = zip(compiled(network, target), compiled(network, target, 12, 4), strict=True)
    linked = link(programs, target)
    assert linked[0].weights == linked[1].weights
    last_layer = 128 * 64
    assert last_layer < len(linked[0].weights) - len(programs[0].weights) < 1.3 * last_layer
    for graph, npu in zip(graphs, linked, strict=True):
        check(graph, npu, target)
