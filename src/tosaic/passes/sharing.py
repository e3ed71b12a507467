"""Equal layers in different functions become one operator, which is then quantised once."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

import torch

from tosaic.ir import Graph, Module, Node, rebuild
from tosaic.ops import Conv


def share_convolutions(module: Module) -> Module:
    earlier: dict[Hashable, list[Conv]] = defaultdict(list)

    def share(graph: Graph) -> Graph:
        def visit(node: Node, inputs: tuple[Node, ...]) -> Node:
            if isinstance(conv := node.op, Conv):
                twin = next((c for c in earlier[_key(conv)] if _equal(c, conv)), conv)
                return replace(node, op=twin, inputs=inputs)
            return node.reading(inputs)

        graph = rebuild(graph, visit) if earlier else graph
        for conv in dict.fromkeys(node.op for node in graph.nodes if isinstance(node.op, Conv)):
            earlier[_key(conv)].append(conv)
        return graph

    return module.map(share)


def _key(conv: Conv) -> Hashable:
    return conv.weight.shape, conv.window, conv.depthwise, conv.weight[0].sum().item()


def _equal(a: Conv, b: Conv) -> bool:
    return torch.equal(a.bias, b.bias) and (a.weight is b.weight or torch.equal(a.weight, b.weight))
