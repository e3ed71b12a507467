"""A rewritten stream computes the same, in fewer cycles and within the SRAM that it is given."""

import pytest

from tests.support.tosa_graphs import I8, U55, given, graph_of
from tests.targets.ethos_u.stream.programs import (
    TARGETS,
    check,
    compiled,
    dense_block,
    layer,
    network,
)
from tosaic import tosa
from tosaic.targets import EthosU
from tosaic.targets.ethos_u.stream import prefetch, time_stream
from tosaic.targets.ethos_u.stream.decoder import decode
from tosaic.targets.ethos_u.stream.hardware import Hardware
from tosaic.targets.ethos_u.stream.operations import CONSTANTS, Compute

SYSTEMS = [*TARGETS, EthosU("ethos-u55-32"), EthosU("alif-e8")]


def recurrence():
    x = given(I8, 1, 1, 1, 96)
    for _ in range(4):
        x = layer(layer(x, 64, 0), 96, 1)
    return graph_of(x)


def classifier():
    x = layer(given(I8, 1, 32, 32, 8), 96, 0, 3)
    x = tosa.MaxPool2d((32, 32), (1, 1), (0, 0, 0, 0))(x)
    for seed in range(5):
        x = layer(x, 96, seed)
    return graph_of(x)


def operations(npu, target):
    return decode(npu.command_stream, Hardware.of(target)).operations


@pytest.mark.parametrize("spare", [0, 1 << 20])
@pytest.mark.parametrize("make", [network, recurrence, dense_block])
@pytest.mark.parametrize("target", SYSTEMS, ids=str)
def test_only_the_places_of_constants_change(target, make, spare):
    graph, npu = compiled(make, target)
    ahead = prefetch(npu, target, spare).npu
    check(graph, ahead, target)
    working = (x.scratch_bytes + x.fast_scratch_bytes for x in (ahead, npu))
    assert next(working) - next(working) == ahead.sram_bytes - npu.sram_bytes <= spare

    def arithmetic(program):
        computes = (x for x in operations(program, target) if isinstance(x, Compute))
        return [(x.function, x.shape, x.block, x.window, x.scale, x.output) for x in computes]

    assert arithmetic(ahead) == arithmetic(npu)


@pytest.mark.parametrize("target", SYSTEMS, ids=str)
def test_weights_that_are_used_again_are_read_once(target):
    _, npu = compiled(recurrence, target)
    ahead = prefetch(npu, target, 16384)

    def fetched(program):
        reads = (span for x in operations(program, target) for span in x.reads)
        return sum(span.size for span in reads if span.region == CONSTANTS)

    # DRAM is fast enough that the first uses are better read in place than waited for.
    in_dram = target == EthosU("ethos-u85-256")
    assert fetched(ahead.npu) <= (0.6 * fetched(npu) if in_dram else len(npu.weights))
    assert ahead.cycles == time_stream(ahead.npu, target).cycles < time_stream(npu, target).cycles


def test_late_weights_arrive_while_early_layers_compute():
    _, npu = compiled(classifier, U55)
    saved = time_stream(npu, U55).cycles - prefetch(npu, U55, 65536).cycles
    assert saved > 0.5 * (4 * 96 * 96) / U55.weight_bytes_per_cycle


def test_sram_that_saves_nothing_is_not_taken():
    _, npu = compiled(network, U55, 48)
    assert prefetch(npu, U55, 1 << 20).npu.sram_bytes < npu.sram_bytes + len(npu.weights) / 2
