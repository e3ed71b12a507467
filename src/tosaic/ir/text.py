"""A graph as text, for tests and for people."""

from dataclasses import Field, fields, is_dataclass
from textwrap import indent

from torch import Tensor

from tosaic.ir.graph import Graph, Input, Op
from tosaic.ir.module import Module
from tosaic.ir.precision import Precision


def to_text(graph: Graph, origins: bool = False) -> str:
    names = {node: f"%{index}" for index, node in enumerate(graph.nodes)}
    lines = [
        " ".join([names[node], "=", _describe(node.op), *(names[x] for x in node.inputs)])
        + f" : {node.type}"
        + " !high" * (node.precision is Precision.HIGH)
        + (f"  # {node.origin}" if origins and node.inputs else "")
        for node in graph.nodes
    ]
    lines += [f"write {slot} {names[y]}" for slot, y in graph.state_out.items()]
    return "\n".join([*lines, "return " + " ".join(names[y] for y in graph.results)])


def module_text(module: Module) -> str:
    parts = [f"state {slot} : {list(initial.shape)}" for slot, initial in module.state.items()]
    for name, function in module.functions.items():
        parts.append(f"function {name}\n" + indent(to_text(function, origins=True), "  "))
    return "\n\n".join(parts) + "\n"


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
