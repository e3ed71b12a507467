"""When each tensor takes memory."""

from tosaic.ir import Graph, Node
from tosaic.ops.functions import Clamp, Table
from tosaic.ops.movement import Constraint, Reshape
from tosaic.ops.port_types import Convert


def in_place(node: Node) -> bool:
    """Whether a node is done within the operation before it, and so takes no memory of its own."""
    same_width = isinstance(node.op, Table) and node.dtype is node.inputs[0].dtype
    return same_width or isinstance(node.op, Reshape | Clamp | Constraint | Convert)


def lifetimes(graph: Graph) -> dict[Node, slice]:
    """The positions among the graph's nodes at which each tensor takes memory."""
    position = {node: i for i, node in enumerate(graph.nodes)}
    ends = dict.fromkeys(graph.outputs, len(position) - 1)
    spans = {}
    for node in reversed(graph.nodes):
        end = max(ends.get(node, 0), position[node])
        for x in node.inputs:
            ends[x] = max(ends.get(x, 0), end if in_place(node) else position[node])
        if node.value is None and not in_place(node):
            spans[node] = slice(position[node], end + 1)
    return spans
