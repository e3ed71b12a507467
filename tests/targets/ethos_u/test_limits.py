"""Each limit and each known fault of Vela's, on both sides.

A test of the far side fails when a release of Vela lifts the limit, and says what can then go.
"""

# ruff: noqa: E501

import numpy as np
import pytest
import torch

import tosaic
from tests.fuzz.check import Fault, Setup, Subject
from tests.fuzz.script import Script
from tests.npu import run_command_stream
from tosaic import tosa
from tosaic.ir import DType, Graph, Input, TensorType, constant
from tosaic.targets import EthosU
from tosaic.targets.ethos_u import limits
from tosaic.targets.ethos_u.vela.compiler import compile_for_npu
from tosaic.targets.ethos_u.vela.workarounds import apply_workarounds
from tosaic.tosa.fixed_point import split_scale

U55, U85 = EthosU("ethos-u55-128"), EthosU("ethos-u85-256")
I8, I16, I32 = DType.INT8, DType.INT16, DType.INT32
ADD = tosa.Elementwise("ADD")


def given(dtype, *shape):
    return Input("x", TensorType(shape, dtype))()


def rescale(x, dtype, factor=1.0):
    return tosa.Rescale(dtype, *split_scale(factor, 16 if x.dtype is DType.INT48 else 32))(x)


def convolve(x, kernel=(1, 1), pad=(0, 0, 0, 0), stride=(1, 1), dilation=(1, 1), factor=0.01):
    shape = (2, *kernel, x.shape[3])
    weights = torch.randint(-9, 9, shape, generator=torch.Generator().manual_seed(0))
    bias = constant([0, 0], I32 if x.dtype is I8 else DType.INT48)
    total = tosa.Conv2d(pad, stride, dilation)(x, constant(weights, I8), bias)
    return rescale(total, x.dtype, factor)


def graph_of(*outputs):
    nodes = Graph((), outputs).nodes
    return Graph(tuple(x for x in nodes if isinstance(x.op, Input)), outputs)


def outcome(graph, target, meaning=None):
    """What Vela makes of a graph: "right", "wrong" or "refused"."""
    try:
        npu = compile_for_npu(tosa.serialize(graph), target)
    except tosaic.BackendError:
        return "refused"
    random = np.random.default_rng(0)
    inputs = [random.integers(-128, 128, x.shape).astype(str(x.dtype)) for x in graph.inputs]
    expected = tosa.simulate(meaning or graph, [torch.from_numpy(x) for x in inputs])
    try:
        results = run_command_stream(npu, target, inputs)
    except AssertionError:  # The stream reads or writes outside its tensors.
        return "wrong"
    same = all(y.startswith(x.numpy().tobytes()) for x, y in zip(expected, results, strict=True))
    return "right" if same else "wrong"


def operations(y, target):
    return len(compile_for_npu(tosa.serialize(graph_of(y)), target).layers)


def padded(amount):
    return convolve(given(I8, 1, 1, 9, 1), (1, 130), (0, 0, amount, 125))


def transposed(dtype, order, *shape):
    return tosa.Transpose(order)(given(dtype, *shape))


def added(dtype, *factors):
    terms = (rescale(given(dtype, 1, 1, 4, 8), I32, factor) for factor in factors)
    return rescale(ADD(*terms), dtype, 0.5 / max(factors))


def product(dtype):
    total = tosa.MatMul()(given(dtype, 1, 3, 4), given(dtype, 1, 4, 5))
    return rescale(total, dtype, 0.003)


def enlarged(factor):
    op = tosa.Resize("NEAREST", (2 * factor, 2) * 2, (1 - factor,) * 2, (factor - 1,) * 2)
    return op(given(I8, 1, 3, 3, 2))


def shifted(count):
    return tosa.Mul(count)(given(I32, 99), constant([1 << 30], I32))


SIDE = limits.MAX_SIDE
# fmt: off
EDGES = {
    "padding": (U85, padded(limits.MAX_PAD), padded(limits.MAX_PAD + 1), "wrong"),
    "rank": (U85, *(tosa.Reverse(0)(given(I8, *(2,) * n)) for n in (limits.MAX_RANK, limits.MAX_RANK + 1)), "refused"),
    "depth of a convolution": (U55, *(convolve(given(I8, 1, 1, 1, n), factor=1e-4) for n in (SIDE, SIDE + 1)), "refused"),
    "transposed side": (U55, *(transposed(I8, (1, 0), n, 2) for n in (SIDE, SIDE + 1)), "refused"),
    "transposed 32-bit depth": (U55, *(transposed(I32, (1, 0, 2), 2, 2, n) for n in (SIDE // 4, SIDE // 4 + 1)), "refused"),
    "adder's scales": (U55, added(I16, 2**14, 2**12), added(I16, 2**13, 2**12), "wrong"),
    "width of a matrix product": (U55, product(I8), product(I16), "refused"),
    "enlargement": (U55, enlarged(8), enlarged(16), "refused"),
    "enlargement by no power of two": (U55, enlarged(4), enlarged(3), "refused"),
    "shift of a product": (U55, shifted(31), shifted(32), "wrong"),
}
# fmt: on


@pytest.mark.parametrize("name", EDGES)
def test_a_limit_is_where_vela_has_it(name):
    target, within, beyond, what_happens = EDGES[name]
    assert [outcome(graph_of(y), target) for y in (within, beyond)] == ["right", what_happens]


def test_the_predicates_agree_with_those_edges():
    assert limits.adder_scales(2.0**12, 2.0**14, 16)
    assert not limits.adder_scales(2.0**12, 2.0**13, 16)
    assert [limits.multiplies_matrices(U55, bits) for bits in (8, 16)] == [True, False]
    resizes = [limits.resizes(U55, y.op, y.inputs[0].type) for y in map(enlarged, (3, 4, 8, 16))]
    assert resizes == [False, True, True, False]
    assert limits.longest_transposed(U55, TensorType((2, 2, SIDE), I32)) == SIDE // 4


def test_a_longer_stride_takes_one_operation_for_each_pixel():
    def strided(n):
        return convolve(given(I8, 1, 2 * n + 1, 2 * n + 1, 8), stride=(n, n))

    assert [operations(strided(limits.MAX_STRIDE + i), U55) for i in (0, 1)] == [1, 9]


def test_a_larger_dilation_takes_more_operations():
    def dilated(n):
        return convolve(given(I8, 1, 12, 12, 8), (2, 2), dilation=(n, n))

    assert operations(dilated(limits.MAX_DILATION), U55) == 1
    assert operations(dilated(limits.MAX_DILATION + 1), U55) > 1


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


def looked_up(x, function):
    entries = constant((20_000 * function(torch.linspace(-1, 1, 513))).round(), I16)
    return rescale(tosa.Table()(x, entries), I16, 2**-7)


def chained_tables():
    operands = looked_up(given(I16, 1, 4, 2, 8), torch.relu), given(I16, 1, 4, 2, 8)
    total = ADD(*(rescale(x, I32, 2**14) for x in operands))
    return looked_up(rescale(total, I16, 2**-15), torch.tanh)


def pooled(x):
    return tosa.MaxPool2d((2, 2), (1, 1), (0, 0, 0, 0))(x)


# fmt: off
FAULTS = {
    "widening a slice": (U55, rescale(second_half(given(I8, 1, 1, 4, 8), 2), I32, 3.3)),
    "narrowing a slice": (U55, rescale(second_half(given(I32, 1, 1, 4, 8), 2), I8, 0.7)),
    "widening a concatenation": (U55, rescale(tosa.Concat(1)(given(I8, 1, 8), given(I8, 1, 8)), I32, 3.3)),
    "narrowing into a concatenation": (U55, tosa.Concat(1)(given(I8, 1, 8), rescale(given(I32, 1, 8), I8, 0.7))),
    "widening after a pool": (U85, rescale(pooled(given(I8, 1, 4, 4, 8)), I16, 128)),
    "unequal 16-bit scales for the adder": (U55, added(I16, 2**13, 2**12)),
    "reducing a slice of lower rank": (U55, tosa.Reduce("REDUCE_MAX", 2)(tosa.Reshape((1, 1, 9, 4))(second_half(given(I8, 2, 9, 4), 0)))),
    "reducing a slice": (U55, tosa.Reduce("REDUCE_MAX", 3)(second_half(given(I8, 2, 16, 1, 4), 0))),
    "reducing into a concatenation": (U55, tosa.Concat(3)(given(I8, 1, 1, 5, 4), tosa.Reduce("REDUCE_MAX", 1)(given(I8, 1, 8, 5, 8)))),
    "two 16-bit tables in a chain": (U85, chained_tables()),
    "padding a batch of slices": (U85, convolve(second_half(given(I8, 2, 6, 4, 8), 1), (3, 3), (1, 1, 1, 1))),
    "broadcasting what another user reshapes": (U55, *broadcast_and_reshaped()),
    "a RESCALE, reshaped for two users": (U85, *rescaled_for_two_readers()),
    "an output that is also transposed": (U85, *returned_and_transposed()),
}
# fmt: on


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_of_velas_is_real_and_is_avoided(name):
    target, *outputs = FAULTS[name]
    graph = graph_of(*outputs)
    assert outcome(graph, target) != "right"
    assert outcome(apply_workarounds(graph, target), target, meaning=graph) == "right"


@pytest.mark.parametrize("target", [U55, U85], ids=str)
def test_what_vela_fuses_is_left_alone(target):
    x = convolve(second_half(given(I8, 1, 8, 4, 2), 1), (3, 3), (1, 1, 1, 1))
    total = ADD(rescale(x, I32, 2**19), rescale(given(I8, 1, 4, 4, 2), I32, 300_000))
    graph = graph_of(tosa.Concat(3)(rescale(total, I8, 1e-6), x))
    assert apply_workarounds(graph, target).outputs == graph.outputs


# fmt: off
BEYOND = {
    "padding": (U55, "x = real(1, 1, 9, 1); y = F.conv2d(x, weight(0, 2, 1, 260, 1), None, 1, (130, 0))"),
    "a pool's padding": (U55, "x = real(1, 1, 140, 1); y = F.max_pool2d(x, (258, 1), 1, (129, 0))"),
    "padding of a dilated batch": (U85, "x = real(2, 4, 300); y = F.conv1d(x, weight(0, 4, 4, 3), None, 1, 130, 65)"),
    "transposed side": (U55, "x = real(65537, 2); y = x.T"),
    "dilation": ("TOSA-1.0+INT", "x = real(1, 1, 8200); y = F.conv1d(x, weight(0, 2, 1, 2), None, 1, 0, 8192)"),
    "stride": ("TOSA-1.0+INT", "x = real(1, 1, 8200); y = F.conv1d(x, weight(0, 2, 1, 3), None, 8193)"),
}
REFUSED = {
    "TOSA allows 8,192": "x = real(1, 1, 8200); y = F.max_pool1d(x, 8193, 1)",
    "needs 7 separate axes": "x = real(2, 2, 2, 2, 2, 2, 2); z = real(2, 1, 2, 1, 2, 1, 2); y = x * z",
}
# fmt: on


@pytest.mark.parametrize("name", BEYOND)
def test_a_model_beyond_a_limit_is_rewritten(name):
    target, text = BEYOND[name]
    Subject(Script.parse(text)).check(Setup(str(target)))


@pytest.mark.parametrize("cause", REFUSED)
def test_or_else_it_is_refused(cause):
    with pytest.raises(Fault, match=f"refused: .*{cause}"):
        Subject(Script.parse(REFUSED[cause])).check(Setup("TOSA-1.0+INT"))
