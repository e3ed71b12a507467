"""What depends on the position alone, such as rotary angles, is looked up and not computed.

That is exact, where a table of a sine over hundreds of radians would not be.
"""

import torch

from tosaic.ir import DType, Graph, Node, constant, evaluate, rebuild
from tosaic.ops import Function, Gather, reshape


def tabulate(graph: Graph, position: Node, count: int) -> Graph:
    """For a `position` below `count`."""
    pure, computed = {position}, set[Node]()
    for node in graph.nodes:
        if node.value is not None or (node.inputs and pure.issuperset(node.inputs)):
            pure.add(node)
            if isinstance(node.op, Function) or not computed.isdisjoint(node.inputs):
                computed.add(node)
    ends = [
        node
        for node in graph.nodes
        if node in computed and node.dtype is DType.FLOAT32
        if not pure.issuperset(graph.users[node])
    ]
    part = Graph((position,), tuple(ends))
    rows = [evaluate(part, [torch.full(position.shape, i).int()]) for i in range(count)]
    tables = {node: torch.stack(column) for node, *column in zip(ends, *rows, strict=True)}

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node not in tables:
            return node.reading(inputs)
        table = constant(tables[node].reshape(1, count, -1))
        return reshape(Gather()(table, reshape(position, (1, 1))), node.shape)

    return rebuild(graph, visit)
