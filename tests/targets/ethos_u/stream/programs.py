"""Small graphs with real weights, and what Vela makes of them."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
from tosa_reference_model import GraphStatus, run

from tests.support.tosa_graphs import ADD, I8, I32, given, graph_of, rescale
from tosaic import tosa
from tosaic.ir import DType, constant
from tosaic.targets import EthosU
from tosaic.targets.ethos_u.stream import emulate, find_hazards
from tosaic.targets.ethos_u.stream.commands import CommandStream
from tosaic.targets.ethos_u.vela.compiler import compile_for_npu

TARGETS = [EthosU(f"ethos-{name}") for name in ("u55-128", "u65-512", "u85-256")]


def integers(seed, *shape):
    return torch.randint(-127, 128, shape, generator=torch.Generator().manual_seed(seed))


def layer(x, outputs, seed, side=1):
    weights = constant(integers(seed, outputs, side, side, x.shape[3]), I8)
    bias = constant(integers(seed, outputs), I32 if x.dtype is I8 else DType.INT48)
    total = tosa.Conv2d((side // 2,) * 4, (1, 1), (1, 1))(x, weights, bias)
    return rescale(total, x.dtype, 0.012 / (side * x.shape[3] ** 0.5))


def network(size=12, last_seed=3):
    """Its first layers are bound by arithmetic and its last by weights, as in most CNNs."""
    x = layer(layer(given(I8, 1, size, size, 16), 32, 0, 3), 32, 1, 3)
    x = tosa.Table()(x, constant(integers(7, 256), I8))
    offset = constant(integers(8, 1, 1, 1, 32), I8)
    x = rescale(ADD(rescale(x, I32, 2**19), rescale(offset, I32, 2**19)), I8, 2**-20)
    x = tosa.MaxPool2d((size, size), (1, 1), (0, 0, 0, 0))(x)
    return graph_of(layer(layer(x, 128, 2), 64, last_seed))


def dense_block():
    """Each layer's result joins the others, so the bytes of live and dead tensors interleave."""
    x = given(I8, 1, 8, 8, 16)
    for seed in range(4):
        x = tosa.Concat(3)(x, layer(layer(x, 128, seed), 24, seed + 4, 3))
    return graph_of(x)


@cache
def compiled(make, target, *arguments):
    graph = make(*arguments)
    return graph, compile_for_npu(tosa.serialize(graph), target)


def samples(graph):
    random = np.random.default_rng(0)
    return [random.integers(-128, 128, x.shape).astype(str(x.dtype)) for x in graph.inputs]


def reference(graph, inputs):
    outputs, status = run(tosa.serialize(graph), inputs)
    assert status == GraphStatus.TOSA_VALID
    return [np.array(y) for y in outputs]


def check(graph, npu, target):
    """The stream gives the results of Arm's reference model, however its operations overlap."""
    inputs = samples(graph)
    assert emulate(npu, target, inputs) == [y.tobytes() for y in reference(graph, inputs)]
    assert not find_hazards(npu, target)


def perceptron(rows, dtype):
    """With a residual sum, which Ethos-U85 chains to the layer before it."""
    x = given(dtype, 1, 1, rows, 320)
    terms = (rescale(y, I32, 2**14) for y in (x, layer(layer(x, 512, 0), 320, 1)))
    return graph_of(layer(rescale(ADD(*terms), dtype, 2**-15), 16, 2))


def edited(npu, target, index, change):
    stream = CommandStream.decode(npu.command_stream, target.family)
    commands = list(stream.commands)
    commands[index] = change(commands[index])
    return replace(npu, command_stream=replace(stream, commands=commands).encode())
