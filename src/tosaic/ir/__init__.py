"""The immutable graph that every stage shares."""

from tosaic.ir.graph import Const, Graph, Input, Node, Op, constant, evaluate
from tosaic.ir.origin import Origin, current_origin, located, unsupported, wide
from tosaic.ir.rewrite import Match, Rule, rebuild, rewrite, rewrite_graph
from tosaic.ir.text import to_text
from tosaic.ir.types import DType, Quant, Shape, TensorType, broadcast, inverse, with_axis
from tosaic.ir.verify import verify

__all__ = [
    "Const",
    "DType",
    "Graph",
    "Input",
    "Match",
    "Node",
    "Op",
    "Origin",
    "Quant",
    "Rule",
    "Shape",
    "TensorType",
    "broadcast",
    "constant",
    "current_origin",
    "evaluate",
    "inverse",
    "located",
    "rebuild",
    "rewrite",
    "rewrite_graph",
    "to_text",
    "unsupported",
    "verify",
    "wide",
    "with_axis",
]
