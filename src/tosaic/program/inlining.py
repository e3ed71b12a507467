"""A method's steps on the target as one TOSA graph, with every turn of a loop written out."""

from collections.abc import Sequence
from functools import partial

from tosaic import tosa
from tosaic.ir import DType, Graph, Input, Node, TensorType
from tosaic.ops.lowering import joined, reshaped, sliced
from tosaic.ports.port import Port, State
from tosaic.program.steps import TosaStep

_Ports = Sequence[Port | State]


def inlined(
    steps: Sequence[TosaStep], results: Sequence[int], inputs: _Ports, outputs: _Ports
) -> bytes:
    # TOSA has no unsigned types: a uint8 port is an int8 tensor of the same bits.
    types = (TensorType(x.device_shape, DType[x.dtype.removeprefix("u").upper()]) for x in inputs)
    given = tuple(Input(x.name, type)() for x, type in zip(inputs, types, strict=True))
    tensors = dict(enumerate(given))
    for step in steps:
        operands, call = [tensors[x] for x in step.inputs], partial(_called, step.graph)
        if repetition := step.repetition:
            operands[-1] = reshaped(operands[-1], (step.calls, operands[-1].size // step.calls))
            made = repetition.run(call, operands, lambda x, i: sliced(x, 0, i, i + 1), _stacked)
        else:
            made = call(*operands)
        tensors.update(zip(step.outputs, made, strict=True))
    ends = (reshaped(tensors[y], x.device_shape) for y, x in zip(results, outputs, strict=True))
    return tosa.serialize(Graph(given, tuple(ends)))


def _called(graph: Graph, *operands: Node) -> list[Node]:
    copies = {x: reshaped(y, x.shape) for x, y in zip(graph.inputs, operands, strict=True)}
    for node in graph.nodes[len(operands) :]:
        copies[node] = node.reading(copies[x] for x in node.inputs)
    return [copies[y] for y in graph.outputs]


def _stacked(rows: list[Node]) -> Node:
    return joined([reshaped(x, (1, x.size)) for x in rows], 0)
