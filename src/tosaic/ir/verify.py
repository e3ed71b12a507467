"""The check between stages. A failure here is the compiler's fault, never the user's."""

from tosaic.ir.graph import Const, Graph, Input, Op
from tosaic.ir.loop import LoopOp


def verify(graph: Graph, vocabulary: type[Op], stage: str) -> Graph:
    """Returns the graph if it is closed, well typed, and speaks only `vocabulary`."""
    declared = set(graph.inputs)
    for node in graph.nodes:
        if isinstance(node.op, Input):
            fault = "" if node in declared else "is not among the graph's inputs"
        elif not isinstance(node.op, vocabulary | Const | LoopOp):
            fault = f"is not a {vocabulary.__name__}"
        else:
            inferred = node.op.infer(*(x.type for x in node.inputs))
            agrees = (inferred.shape, inferred.dtype) == (node.shape, node.dtype)
            fault = "" if agrees else f"should have type {inferred}"
        if fault:
            raise TypeError(f"after {stage}, {node} from {node.origin} {fault}")
    return graph
