"""Each known miscompilation of Vela's is real, and its workaround avoids it."""

# ruff: noqa: E501

import pytest
import torch

from tests.support.tosa_graphs import (
    ADD,
    I8,
    I16,
    I32,
    U55,
    U85,
    added,
    convolve,
    given,
    graph_of,
    outcome,
    rescale,
)
from tosaic import tosa
from tosaic.ir import constant
from tosaic.targets import EthosU
from tosaic.targets.ethos_u.vela.workarounds import apply_workarounds


def second_half(x, axis):
    start = tuple(n // 2 * (i == axis) for i, n in enumerate(x.shape))
    return tosa.Slice(start, tuple(n - skip for n, skip in zip(x.shape, start, strict=True)))(x)


def returned_and_transposed():
    y = tosa.Reshape((7, 9))(given(I8, 7, 9, 1, 1))
    return y, tosa.Transpose((1, 0))(y)


def broadcast_and_reshaped():
    x = given(I32, 1, 4, 1, 2)
    return ADD(x, given(I32, 1, 1, 3, 2)), ADD(
        tosa.Reshape((1, 1, 8, 1))(x), given(I32, 1, 1, 8, 1)
    )


def rescaled_for_two_readers():
    y = tosa.Reshape((1, 8, 4, 8))(rescale(given(I8, 16, 16), I8, 0.7))
    seven = constant([[[[7]]]], I8)
    return [rescale(op(rescale(y, I32), rescale(seven, I32)), I8, 0.5) for op in (ADD, tosa.Mul())]


def joined_and_multiplied():
    part = tosa.Slice((0, 0, 0, 0), (1, 4, 30, 3))(given(I8, 1, 4, 32, 3))
    transposed = tosa.Reshape((4, 3, 30))(tosa.Transpose((0, 1, 3, 2))(part))
    product = tosa.MatMul(-22, 8)(given(I8, 4, 8, 3), transposed)
    return tosa.Concat(1)(given(I8, 1, 1, 30, 3), part), product


def one_table_around_a_transpose():
    entries = constant(torch.arange(127, -129, -1), I8)
    first, second = (tosa.Table()(given(I8, 8, 8), entries) for _ in range(2))
    return first, tosa.Transpose((1, 0))(second)


def scalar_times_five_axes():
    factors = given(I8, 1, 1, 1, 1, 1), given(I8, 4, 2, 4, 2, 2)
    return rescale(tosa.Mul()(*(rescale(x, I32) for x in factors)), I8, 0.01)


def looked_up(x, function):
    entries = constant((20_000 * function(torch.linspace(-1, 1, 513))).round(), I16)
    return rescale(tosa.Table()(x, entries), I16, 2**-7)


def chained_tables():
    operands = looked_up(given(I16, 1, 4, 2, 8), torch.relu), given(I16, 1, 4, 2, 8)
    total = ADD(*(rescale(x, I32, 2**14) for x in operands))
    return looked_up(rescale(total, I16, 2**-15), torch.tanh)


def with_three_biases(kind, shape):
    x, weights = given(I8, 1, 4, 4, 2), constant(torch.full(shape, 3), I8)
    convolution = kind((0,) * 4, (1, 1), (1, 1))
    return [rescale(convolution(x, weights, constant([b, 7], I32)), I8, 0.1) for b in (0, 90, -90)]


def pooled(x):
    return tosa.MaxPool2d((2, 2), (1, 1), (0, 0, 0, 0))(x)


# fmt: off
MISCOMPILATIONS = {
    "widening a slice": (U55, rescale(second_half(given(I8, 1, 1, 4, 8), 2), I32, 3.3)),
    "narrowing a slice": (U55, rescale(second_half(given(I32, 1, 1, 4, 8), 2), I8, 0.7)),
    "narrowing some channels": (U55, rescale(second_half(given(I32, 1, 4, 4, 8), 3), I8, 0.7)),
    "multiplying part of a matrix": (U55, rescale(tosa.MatMul()(second_half(given(I8, 1, 6, 4), 1), second_half(given(I8, 1, 4, 10), 2)), I8, 0.003)),
    "a slice of four axes, read as five": (U85, rescale(tosa.Reshape((1, 2, 2, 3, 8))(second_half(given(I8, 4, 2, 3, 8), 0)), I8, 0.7)),
    "dilating over a slice": (U85, convolve(second_half(given(I8, 1, 16, 8, 8), 1), (3, 3), (3, 3, 3, 3), dilation=(3, 3))),
    "widening a concatenation": (U55, rescale(tosa.Concat(1)(given(I8, 1, 8), given(I8, 1, 8)), I32, 3.3)),
    "narrowing into a concatenation": (U55, tosa.Concat(1)(given(I8, 1, 8), rescale(given(I32, 1, 8), I8, 0.7))),
    "widening after a pool": (U85, rescale(pooled(given(I8, 1, 4, 4, 8)), I16, 128)),
    "unequal 16-bit scales for the adder": (U55, added(I16, 2**13, 2**12)),
    "reducing a slice of lower rank": (U55, tosa.Reduce("REDUCE_MAX", 2)(tosa.Reshape((1, 1, 9, 4))(second_half(given(I8, 2, 9, 4), 0)))),
    "reducing a slice": (U55, tosa.Reduce("REDUCE_MAX", 3)(second_half(given(I8, 2, 16, 1, 4), 0))),
    "reducing into a concatenation": (U55, tosa.Concat(3)(given(I8, 1, 1, 5, 4), tosa.Reduce("REDUCE_MAX", 1)(given(I8, 1, 8, 5, 8)))),
    "multiplying into a concatenation": (U55, tosa.Concat(2)(given(I8, 1, 1, 2, 4), tosa.Reshape((1, 1, 2, 4))(rescale(tosa.MatMul(0, 0)(given(I8, 1, 2, 3), given(I8, 1, 3, 4)), I8, 0.004)))),
    "narrowing a tiled tensor": (U55, rescale(tosa.Tile((1, 2, 1))(given(I32, 8, 1, 4)), I8, 0.3)),
    "reducing a concatenated column": (U85, tosa.Reduce("REDUCE_MAX", 3)(tosa.Reshape((1, 16, 1, 4))(tosa.Concat(1)(given(I8, 1, 8, 4, 1), given(I8, 1, 8, 4, 1))))),
    "a slice, joined and transposed for a product": (U55, *joined_and_multiplied()),
    "summing a widened slice": (U85, tosa.Reduce("REDUCE_SUM", 3)(rescale(tosa.Slice((0, 0, 3, 0), (1, 9, 1, 4))(given(I8, 1, 9, 4, 4)), I32, 1))),
    "widening between concatenations": (U85, tosa.Concat(3)(given(I32, 1, 1, 7, 1), rescale(tosa.Concat(2)(given(I8, 1, 1, 4, 9), given(I8, 1, 1, 3, 9)), I32, 1))),
    "two 16-bit tables in a chain": (U85, chained_tables()),
    "padding a batch of slices": (U85, convolve(second_half(given(I8, 2, 6, 4, 8), 1), (3, 3), (1, 1, 1, 1))),
    "broadcasting what another user reshapes": (U55, *broadcast_and_reshaped()),
    "a RESCALE, reshaped for two users": (U85, *rescaled_for_two_readers()),
    "equal weights, other biases": (U85, *with_three_biases(tosa.Conv2d, (2, 1, 1, 2))),
    "equal depthwise weights, other biases": (U55, *with_three_biases(tosa.DepthwiseConv2d, (2, 2, 2, 1))),
    "one table, before and after a transpose": (EthosU("ethos-u55-64"), *one_table_around_a_transpose()),
    "a scalar times five axes": (U55, scalar_times_five_axes()),
    "an output that is also transposed": (U85, *returned_and_transposed()),
}
# fmt: on


@pytest.mark.parametrize("name", MISCOMPILATIONS)
def test_a_miscompilation_is_real_and_is_avoided(name):
    target, *outputs = MISCOMPILATIONS[name]
    graph = graph_of(*outputs)
    assert outcome(graph, target) != "right"
    assert outcome(apply_workarounds(graph, target), target, meaning=graph) == "right"


@pytest.mark.parametrize("target", [U55, U85], ids=str)
def test_what_vela_fuses_is_left_alone(target):
    x = convolve(second_half(given(I8, 1, 8, 4, 2), 1), (3, 3), (1, 1, 1, 1))
    total = ADD(rescale(x, I32, 2**19), rescale(given(I8, 1, 4, 4, 2), I32, 300_000))
    graph = graph_of(tosa.Concat(3)(rescale(total, I8, 1e-6), x))
    assert apply_workarounds(graph, target).outputs == graph.outputs
