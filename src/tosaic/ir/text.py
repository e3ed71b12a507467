"""A graph as text, for tests and for people."""

from dataclasses import Field, fields, is_dataclass

from torch import Tensor

from tosaic.ir.graph import Graph, Input, Op


def to_text(graph: Graph) -> str:
    names = {node: f"%{index}" for index, node in enumerate(graph.nodes)}
    lines = [
        " ".join([names[node], "=", _describe(node.op), *(names[x] for x in node.inputs)])
        + f" : {node.type}"
        for node in graph.nodes
    ]
    return "\n".join([*lines, "return " + " ".join(names[x] for x in graph.outputs)])


def _describe(op: Op) -> str:
    if isinstance(op, Input):
        return f"Input({op.name})"
    declared: tuple[Field[object], ...] = fields(op) if is_dataclass(op) else ()
    shown = [
        f"{field.name}={_attribute(value)}"
        for field in declared
        if field.repr
        and (isinstance(value := getattr(op, field.name), Tensor) or value != field.default)
    ]
    return type(op).__name__ + (f"({', '.join(shown)})" if shown else "")


def _attribute(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.item():g}" if value.numel() == 1 else f"<{list(value.shape)}>"
    if isinstance(value, Graph):
        return "{" + "; ".join(_describe(n.op) for n in value.nodes if n.inputs) + "}"
    if isinstance(value, tuple) and len(value) > 8:
        return f"<{len(value)} values>"
    return str(value)
