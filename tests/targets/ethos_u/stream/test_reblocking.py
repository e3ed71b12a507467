"""A layer that two methods apply to different numbers of rows is stored once."""

import pytest

from tests.support.tosa_graphs import I8, I16, U85
from tests.targets.ethos_u.stream.programs import TARGETS, check, compiled, perceptron
from tosaic import tosa
from tosaic.targets.ethos_u.stream import link, share_encodings
from tosaic.targets.ethos_u.vela.compiler import compile_for_npu


@pytest.mark.parametrize("dtype", [I8, I16], ids=str)
@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_two_methods_take_the_flash_of_one(target, dtype):
    graphs = [perceptron(rows, dtype) for rows in (1, 32)]
    programs = [
        compile_for_npu(tosa.serialize(graph), target, disabled=["WeightBuffering"])
        for graph in graphs
    ]
    alone = len(programs[0].weights)
    assert len(link(programs, target)[0].weights) > 1.4 * alone
    linked = link(share_encodings(programs, graphs, target, 1), target)
    assert len(linked[0].weights) < 1.02 * alone
    for graph, npu in zip(graphs, linked, strict=True):
        check(graph, npu, target)


def test_a_small_saving_leaves_velas_commands_alone():
    graphs, programs = zip(*(compiled(perceptron, U85, rows, I8) for rows in (1, 8)), strict=True)
    assert share_encodings(programs, graphs, U85, 100_000) != list(programs)
    assert share_encodings(programs, graphs, U85, 1_000_000) == list(programs)
