"""Runs a graph of either vocabulary."""

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tosaic.ir.graph import Graph, Node
from tosaic.ir.loop import Carried, Exit, Last, Loop, Rows, bodies

Watch = Callable[[Node, Tensor], Tensor]


class _Order:
    """The nodes outside loops, each with the operands that nothing needs after it."""

    def __init__(self, graph: Graph) -> None:
        self.bodies = bodies(graph)
        inside = {node for body in self.bodies.values() for node in body}
        self.steps: dict[Node, list[Node]] = {x: [] for x in graph.nodes if x not in inside}
        last = {x: node for node in self.steps for x in node.inputs}
        kept = {*graph.outputs, *inside, *(x for node in inside for x in node.inputs)}
        for x in last.keys() - kept:
            self.steps[last[x]].append(x)


_orders: WeakKeyDictionary[Graph, _Order] = WeakKeyDictionary()


def evaluate(graph: Graph, inputs: Sequence[Tensor], watch: Watch | None = None) -> list[Tensor]:
    """`watch` sees each value, in each turn of a loop, and returns the one to use."""
    order = _orders.get(graph) or _orders.setdefault(graph, _Order(graph))
    values = dict(zip(graph.inputs, inputs, strict=True))
    ended: dict[Loop, list[list[Tensor]]] = {}
    for node, dead in order.steps.items():
        if isinstance(op := node.op, Exit):
            if op.loop not in ended:
                ended[op.loop] = _turns(op.loop, order.bodies[op.loop], node.inputs, values, watch)
            turns = ended[op.loop]
            if isinstance(op, Last):
                values[node] = turns[-1][op.index]
            else:
                values[node] = torch.cat([turns[i][-1] for i in op.loop.turns])
        elif node not in values:
            values[node] = op.evaluate(*[values[x] for x in node.inputs])
        if watch:
            values[node] = watch(node, values[node])
        for operand in dead:
            del values[operand]
    return [values[node] for node in graph.outputs]


def _turns(
    loop: Loop,
    body: Sequence[Node],
    results: Sequence[Node],
    values: dict[Node, Tensor],
    watch: Watch | None,
) -> list[list[Tensor]]:
    turns: list[list[Tensor]] = []
    for turn in loop.turns:
        for node in body:
            operands = [values[x] for x in node.inputs]
            if isinstance(node.op, Carried):
                value = turns[-1][node.op.index] if turns else operands[0]
            elif isinstance(node.op, Rows):
                value = operands[0].narrow(0, turn * node.shape[0], node.shape[0])
            else:
                value = node.op.evaluate(*operands)
            values[node] = watch(node, value) if watch else value
        turns.append([values[y] for y in results])
    return turns
