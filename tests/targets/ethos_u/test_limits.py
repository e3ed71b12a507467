"""Each limit, on both sides.

A test of the far side fails when a release of Vela lifts the limit, and says what can then go.
"""

# ruff: noqa: E501

import pytest

from tests.fuzz.check import Fault, Setup, Subject
from tests.fuzz.script import Script
from tests.support.tosa_graphs import (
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
from tosaic.ir import TensorType, constant
from tosaic.targets.ethos_u import limits
from tosaic.targets.ethos_u.vela.compiler import compile_for_npu
from tosaic.tosa.limits import MAX_RANK


def operations(y, target):
    return len(compile_for_npu(tosa.serialize(graph_of(y)), target).layers)


def padded(amount):
    return convolve(given(I8, 1, 1, 9, 1), (1, 130), (0, 0, amount, 125))


def transposed(dtype, order, *shape):
    return tosa.Transpose(order)(given(dtype, *shape))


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
    "rank": (U85, *(tosa.Reverse(0)(given(I8, *(2,) * n)) for n in (MAX_RANK, MAX_RANK + 1)), "refused"),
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
