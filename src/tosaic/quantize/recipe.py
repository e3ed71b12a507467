"""Every decision of the quantiser."""

import json
from dataclasses import dataclass

from tosaic.ir import DType, Graph, Node, Quant, TensorType, rebuild


@dataclass(frozen=True)
class Recipe:
    types: list[tuple[str, float, int]]

    def to_json(self) -> str:
        return json.dumps(self.types)

    @classmethod
    def from_json(cls, text: str) -> "Recipe":
        return cls(json.loads(text))


def apply(graph: Graph, recipe: Recipe) -> Graph:
    types = dict(zip(graph.nodes, recipe.types, strict=True))

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.value is not None:
            return node
        dtype, scale, zero_point = types[node]
        typed = TensorType(node.shape, DType[dtype], Quant(scale, zero_point))
        return node.reading(inputs).typed(typed)

    return rebuild(graph, visit)
