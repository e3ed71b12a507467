"""The graph, its text, its verifier, its origins and the rewrite driver, on a toy vocabulary."""

from dataclasses import FrozenInstanceError, dataclass

import pytest
import torch

from tosaic.errors import Unsupported
from tosaic.ir import (
    DType,
    Graph,
    Input,
    Node,
    Op,
    Origin,
    Precision,
    Quant,
    TensorType,
    broadcast,
    constant,
    current_origin,
    evaluate,
    high_precision,
    inverse,
    located,
    rebuild,
    rewrite,
    rewrite_graph,
    to_text,
    unsupported,
    verify,
)


class Toy(Op):
    def infer(self, x, *_):
        return x


@dataclass(frozen=True)
class Scale(Toy):
    by: float = 1

    def evaluate(self, x):
        return x * self.by


@dataclass(frozen=True)
class Plus(Toy):
    def evaluate(self, x, y):
        return x + y


@rewrite(Scale)
def merge_scales(m):
    if isinstance(m.x.op, Scale) and m.single_use(m.x):
        return Scale(m.op.by * m.x.op.by)(*m.x.inputs)


def given(name="x", shape=(2,)):
    return Input(name, TensorType(shape, DType.FLOAT32))()


def inside(module):
    return located(Origin(((module, "Layer"),), f"model.py:1    self.{module}(x)"))


def operators(graph):
    return [node.op for node in graph.nodes if node.inputs]


def test_text_shows_operators_operands_and_types():
    x, unused = given(), given("unused", ())
    stored = TensorType((2,), DType.INT8, Quant(0.25, -3))
    y = Plus()(Scale(3)(x).typed(stored), constant([1, 2]))
    assert to_text(Graph((x, unused), (y, Scale()(x), y))).splitlines() == [
        "%0 = Input(x) : float32[2]",
        "%1 = Input(unused) : float32[]",
        "%2 = Scale(by=3) %0 : int8[2] ×0.25 @-3",
        "%3 = Const(value=<[2]>, dtype=float32) : float32[2]",
        "%4 = Plus %2 %3 : int8[2] ×0.25 @-3",
        "%5 = Scale %0 : float32[2]",
        "return %4 %5 %4",
    ]


def test_a_node_cannot_be_edited():
    with pytest.raises(FrozenInstanceError):
        Scale(2)(given()).inputs = ()


def test_encoding_rounds_to_nearest_and_saturates():
    stored = TensorType((4,), DType.INT8, Quant(0.5, 10))
    values = stored.encode(torch.tensor([-1e9, -0.3, 0.8, torch.inf]))
    assert values.tolist() == [-128, 9, 12, 127]
    assert stored.decode(values).tolist() == [-69, -0.5, 1, 58.5]


def test_shape_arithmetic():
    assert inverse((2, 0, 1)) == (1, 2, 0)
    assert broadcast((2, 1, 3), (1, 4, 3)) == (2, 4, 3)
    with pytest.raises(TypeError, match="do not broadcast"):
        broadcast((2, 3), (2, 4))


def test_evaluation_computes_each_node_once_and_lets_a_watcher_replace_it():
    x = given()
    twice, seen = Scale(2)(x), []

    def watch(node, value):
        seen.append(node)
        return value + 1 if node is twice else value

    graph = Graph((x,), (Plus()(twice, twice), twice, x))
    results = evaluate(graph, [torch.ones(2)], watch)
    assert [y.tolist() for y in results] == [[6, 6], [3, 3], [1, 1]]
    assert seen == graph.nodes


def test_the_verifier_names_the_stage_the_origin_and_the_fault():
    x = given()
    with inside("head"):
        y = Scale(2)(x)
    graph = Graph((x,), (Plus()(y, constant([1, 2])),))
    assert verify(graph, Toy, "folding") is graph
    with pytest.raises(TypeError, match=r"after folding, .* from head \(Layer\) is not a Plus"):
        verify(graph, Plus, "folding")
    with pytest.raises(TypeError, match="is not among the graph's inputs"):
        verify(Graph((), (y,)), Toy, "folding")
    with pytest.raises(TypeError, match=r"should have type float32\[2\]"):
        verify(Graph((x,), (y.typed(TensorType((3,), DType.FLOAT32)),)), Toy, "folding")


def test_origins_nest_and_are_restored_after_an_error():
    with inside("outer"):
        with pytest.raises(KeyError), inside("inner"), high_precision():
            assert (given().origin.module, given().precision) == ("inner", Precision.HIGH)
            raise KeyError
        assert (given().origin.module, given().precision) == ("outer", Precision.DEFAULT)
    assert current_origin() == Origin()


def test_a_replacement_takes_the_origin_of_the_node_that_it_replaces():
    x = given()
    with inside("first"):
        y = Scale(2)(x)
    with inside("second"):
        y = Scale(3)(y)
    (result,) = rewrite_graph(Graph((x,), (y,)), [merge_scales]).outputs
    assert (result.op, result.origin.module) == (Scale(6), "second")


def test_every_obstacle_is_reported_at_once():
    x = y = given()
    for module, by in (("a", -1), ("b", 1), ("c", -2)):
        with inside(module):
            y = Scale(by)(y)

    def refuse_negative(node, inputs):
        if isinstance(node.op, Scale) and node.op.by < 0:
            raise unsupported(f"a gain of {node.op.by}", "negate it")
        return node.reading(inputs)

    with pytest.raises(Unsupported) as error:
        rebuild(Graph((x,), (y,)), refuse_negative)
    assert [(o.module, o.source[-9:], o.cause) for o in error.value.obstacles] == [
        ("a (Layer)", "self.a(x)", "a gain of -1"),
        ("c (Layer)", "self.c(x)", "a gain of -2"),
    ]


def test_a_long_chain_needs_no_recursion_and_linear_work():
    x = y = given()
    for _ in range(3000):
        y = Scale(-1)(y)
    offers = []
    graph = rewrite_graph(Graph((x,), (y,)), [rewrite(Scale)(offers.append), merge_scales])
    assert operators(graph) == [Scale(1)]
    assert len(offers) <= 2 * 3000


def test_a_node_that_is_returned_or_read_twice_is_not_private():
    x = given()
    shared = Scale(2)(x)
    for other in (shared, Scale(5)(shared)):
        graph = Graph((x,), (Scale(3)(shared), other))
        assert operators(rewrite_graph(graph, [merge_scales])) == operators(graph)


def test_a_node_becomes_private_once_its_other_reader_is_gone():
    @rewrite(Plus)
    def drop_zero(m):
        return m.x if m.inputs[1].op == Scale(0) else None

    x = given()
    shared = Scale(2)(x)
    graph = Graph((x,), (Scale(3)(shared), Plus()(x, Scale(0)(shared))))
    result = rewrite_graph(graph, [drop_zero, merge_scales])
    assert (operators(result), result.outputs[1]) == ([Scale(6)], x)


def test_equal_nodes_merge_unless_that_is_forbidden():
    x = given()
    graph = Graph((x,), (Plus()(Scale(2)(x), Scale(2)(x)),))
    assert operators(rewrite_graph(graph, [])) == [Scale(2), Plus()]
    assert len(operators(rewrite_graph(graph, [], share=lambda op: False))) == 3


def test_an_input_survives_when_nothing_reads_it_any_more():
    x = given()
    graph = rewrite_graph(Graph((x,), (Scale(0)(x),)), [rewrite(Scale)(lambda m: constant([0, 0]))])
    assert (graph.inputs, graph.outputs[0].value.tolist()) == ((x,), [0, 0])


def test_a_rule_that_changes_a_type_is_named():
    @rewrite(Scale)
    def shrink(m):
        return Node(Plus(), (m.x, m.x), TensorType((1,), DType.FLOAT32), m.node.origin)

    x = given()
    with pytest.raises(TypeError, match=r"shrink turned float32\[2\] into float32\[1\]"):
        rewrite_graph(Graph((x,), (Scale(2)(x),)), [shrink])


@pytest.mark.parametrize("behind", [False, True], ids=["at one node", "from sweep to sweep"])
def test_rules_that_undo_each_other_are_named(behind):
    @rewrite(Scale)
    def split(m):
        if m.op.by == 2:
            return Scale(-1)(Scale(-2)(m.x))

    @rewrite(Scale)
    def join(m):
        if m.op.by == -1:
            doubled = Scale(2)(*m.x.inputs)
            return Scale(1)(doubled) if behind else doubled

    x = given()
    with pytest.raises(RuntimeError, match=r"undo each other.*join.*split"):
        rewrite_graph(Graph((x,), (Scale(2)(x),)), [split, join])
