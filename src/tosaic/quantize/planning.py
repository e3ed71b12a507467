"""Chooses every type."""

from tosaic.ir import DType, Graph, Node
from tosaic.ops import Masked, Pin
from tosaic.quantize.recipe import Recipe
from tosaic.quantize.settings import Settings
from tosaic.quantize.statistics import Statistics
from tosaic.targets import Target


def plan(graph: Graph, statistics: Statistics, target: Target, settings: Settings) -> Recipe:
    groups = {node: [node] for node in graph.nodes}

    def tie(a: Node, b: Node) -> None:
        if a.dtype is b.dtype is DType.FLOAT32 and groups[a] is not groups[b]:
            small, large = sorted((groups[a], groups[b]), key=len)
            large += small
            groups.update(dict.fromkeys(small, large))

    pins: dict[Pin, Node] = {}
    for node in graph.nodes:
        if isinstance(node.op, Pin):
            tie(node, pins.setdefault(node.op, node))
        for x in node.inputs if getattr(node.op, "moves", False) else ():
            tie(node, x)
    for i in range(1, statistics.state_count + 1):
        tie(graph.inputs[-i], graph.outputs[-i])

    def choose(group: list[Node]) -> tuple[str, float, int]:
        if group[0].dtype is not DType.FLOAT32:
            return ("INT8" if group[0].dtype is DType.BOOL else "INT32", 1.0, 0)
        for n in group:
            if isinstance(n.op, Pin) and n.op.dtype and n.op.quant:
                return n.op.dtype.name, n.op.quant.scale, n.op.quant.zero_point
        low = min(statistics.ranges[n][0] for n in group)
        high = max(statistics.ranges[n][1] for n in group)
        masked = any(isinstance(n.op, Masked) for n in group)
        low -= masked * Masked.MARGIN
        if masked or settings.precision is DType.INT16 or any(n.origin.wide for n in group):
            return "INT16", 1.5 * max(high, -low) / 32767 or 1.0, 0
        scale = (high - low) / 255 or 1.0
        return "INT8", scale, round(-low / scale) - 128

    chosen = {group[0]: choose(group) for node, group in groups.items() if node is group[0]}
    return Recipe([chosen[groups[node][0]] for node in graph.nodes])
