"""Cases that ONNX's node tests leave out. The standard's definitions give the results."""

import numpy as np
import pytest
import torch

import tosaic

onnx = pytest.importorskip("onnx")

FLOAT = "TOSA-1.0+FP"
SQUARE = np.float32([[1, -2], [-3, 4]])
OFF_ON = {"depth": np.int64(3), "values": np.float32([0, 1])}
ONE, ZERO = np.float32(1), np.int8(0)

# The opset, the call, its operands, and its result.
CASES = {
    "one-hot out of range": (
        11,
        "OneHot",
        {"x": np.int64([-1, 3, -4]), **OFF_ON},
        [[0, 0, 1], [0, 0, 0], [0, 0, 0]],
    ),
    "one-hot before indices could be negative": (
        9,
        "OneHot",
        {"x": np.int64([-1, 1]), **OFF_ON},
        [[0, 0, 0], [0, 1, 0]],
    ),
    "first resize rounds up to shrink": (
        10,
        'Resize<mode="nearest">',
        {"x": np.float32([[[[0, 1, 2, 3, 4]]]]), "scales": np.float32([1, 1, 1, 0.7])},
        [[[[0, 2, 3]]]],
    ),
    "first resize rounds down to grow": (
        10,
        'Resize<mode="nearest">',
        {"x": np.float32([[[[0, 1]]]]), "scales": np.float32([1, 1, 1, 1.5])},
        [[[[0, 0, 1]]]],
    ),
    "L1 norm of negatives": (
        13,
        "LpNormalization<p=1>",
        {"x": SQUARE},
        [[1 / 3, -2 / 3], [-3 / 7, 4 / 7]],
    ),
    "softplus of a large number": (13, "Softplus", {"x": np.float32([100, 0])}, [100, np.log(2)]),
    "old broadcast along an axis": (
        6,
        "Add<broadcast=1, axis=0>",
        {"x": SQUARE, "rows": np.float32([10, 20])},
        [[11, 8], [17, 24]],
    ),
    "old slopes for each channel": (
        6,
        "PRelu",
        {"x": SQUARE[None], "slope": np.float32([2, 3])},
        [[[1, -4], [-9, 4]]],
    ),
    "old product with beta": (
        6,
        "Gemm<beta=2.0>",
        {"x": SQUARE, "b": np.eye(2, dtype=np.float32), "c": SQUARE},
        3 * SQUARE,
    ),
    "axes in any order": (11, "Unsqueeze<axes=[1, 0]>", {"x": np.float32([1, 2])}, [[[1, 2]]]),
    "global pool of a volume": (
        13,
        "GlobalMaxPool",
        {"x": SQUARE.reshape(1, 1, 2, 2, 1)},
        [[[[[4]]]]],
    ),
    "a zero point for each row": (
        13,
        "MatMulInteger",
        {"x": np.int8(SQUARE), "b": np.eye(2, dtype=np.int8), "zero": np.int8([1, 2])},
        [[0, -3], [-5, 2]],
    ),
    "a quantised product saturates": (
        13,
        "QLinearMatMul",
        {"x": np.int8([[100]]), "xs": ONE, "xz": ZERO, "w": np.int8([[2, -2]])}
        | {"ws": ONE, "wz": ZERO, "ys": ONE, "yz": ZERO},
        [[127, -128]],
    ),
}


def saved(folder, opset, call, operands, stored):
    """A model of one call, whose first operand is either its input or stored with the rest."""
    x = operands["x"]
    kind = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
    graph = onnx.helper.make_graph(
        [onnx.parser.parse_node(f"y = {call}({', '.join(operands)})")],
        "g",
        [] if stored else [onnx.helper.make_tensor_value_info("x", kind, x.shape)],
        [onnx.helper.make_empty_tensor_value_info("y")],
        [
            onnx.numpy_helper.from_array(np.asarray(value), name)
            for name, value in operands.items()
            if stored or name != "x"
        ],
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)])
    onnx.save(model, path := folder / "model.onnx")
    return path


@pytest.mark.parametrize("stored", [False, True], ids=["of an input", "of constants"])
@pytest.mark.parametrize("name", CASES)
def test_follows_the_standard(name, stored, tmp_path):
    opset, call, operands, expected = CASES[name]
    program = tosaic.compile(saved(tmp_path, opset, call, operands, stored), target=FLOAT)
    actual = program.run(*([] if stored else [torch.tensor(operands["x"])])).numpy()
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def test_a_constant_scatter_may_multiply(tmp_path):
    operands = {"x": SQUARE, "at": np.int64([[1, 0]]), "by": np.float32([[2, 3]])}
    path = saved(tmp_path, 16, 'ScatterElements<reduction="mul">', operands, stored=True)
    assert tosaic.compile(path, target=FLOAT).run().tolist() == [[1, -6], [-6, 4]]


def test_a_constant_scatter_that_the_evaluator_gets_wrong_is_refused(tmp_path):
    operands = {"x": SQUARE[:1, :1], "at": np.int64([[0, 0]]), "by": np.float32([5])}
    path = saved(tmp_path, 18, 'ScatterND<reduction="max">', operands, stored=True)
    (obstacle,) = tosaic.check(path, target=FLOAT)
    assert "ScatterND with these attributes" in obstacle.cause


def parsed(folder, text):
    header = '<ir_version: 10, opset_import: ["" : 20]> g '
    onnx.save(onnx.parser.parse_model(header + text), path := folder / "model.onnx")
    return path


def loop(folder, count, condition, again):
    return parsed(
        folder,
        f"""(float[2] x) => (float[2] y)
        <int64 n = {{{count}}}, int64 two = {{2}}, bool yes = {{1}}> {{
            y = Loop(n, {condition}, x) <body = b (int64 i, bool go, float[2] a)
                => (bool again, float[2] z) {{ again = {again}  z = Add(a, x) }}>
        }}""",
    )


@pytest.mark.parametrize("condition", ['""', "yes"])
def test_a_loop_that_is_too_long_is_refused_before_it_is_unrolled(condition, tmp_path, monkeypatch):
    monkeypatch.setattr("tosaic.importers.limits.OPERATORS", 10)
    (obstacle,) = tosaic.check(loop(tmp_path, 4097, condition, "Identity(go)"), target=FLOAT)
    assert "more than 4,096 passes" in obstacle.cause


def test_a_loop_may_stop_long_before_its_count(tmp_path):
    program = tosaic.compile(loop(tmp_path, 2**63 - 1, "yes", "Less(i, two)"), target=FLOAT)
    assert program.run(torch.tensor([1.0, 2])).tolist() == [4, 8]


def test_a_scan_has_the_limit_of_a_loop(tmp_path):
    text = """(float[4097, 1] x) => (float[4097, 1] y)
        { y = Scan(x) <num_scan_inputs = 1, body = b (float[1] a) => (float[1] z) {z = Neg(a)}> }"""
    (obstacle,) = tosaic.check(parsed(tmp_path, text), target=FLOAT)
    assert "more than 4,096 passes" in obstacle.cause
