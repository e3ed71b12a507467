"""State that adds to itself is kept at 16 bits."""

from dataclasses import replace

from tosaic.ir import DType, Graph, Node, rebuild
from tosaic.ir.graph import in_order
from tosaic.ops import Pointwise, SemanticOp, Where


def widen_accumulators(graph: Graph, state_count: int) -> Graph:
    """Marks the element-wise arithmetic on the way from a buffer to its own next value.

    Each call rounds such a buffer again, so at 8 bits a running mean stalls and a sum drifts.
    History that only moves is never rounded twice, and stays as it is.
    """
    looped: set[Node] = set()
    for i in range(1, state_count + 1):
        reached = {graph.inputs[-i]}
        for node in in_order([graph.outputs[-i]], known=_Mixing()):
            if reached.intersection(node.inputs):
                reached.add(node)
        looped |= {node for node in reached if _rounds(node)}

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node:
        node, marked = node.reading(inputs), node in looped
        return replace(node, origin=replace(node.origin, wide=True)) if marked else node

    return rebuild(graph, visit) if looped else graph


def _moves(node: Node) -> bool:
    return isinstance(node.op, SemanticOp) and (
        node.op.preserves_scale or isinstance(node.op, Where)
    )


def _rounds(node: Node) -> bool:
    return isinstance(node.op, Pointwise) and node.dtype is DType.FLOAT32 and not _moves(node)


class _Mixing:
    """Holds every node that neither moves values nor works on each by itself."""

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and not (_moves(node) or _rounds(node))
