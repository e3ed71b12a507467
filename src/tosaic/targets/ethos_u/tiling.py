"""Lowers the peak of SRAM, by taking a few channels at a time through a chain of layers.

A convolution that feeds a pool or a depthwise convolution need never hold its whole result. Unlike
Vela's stripes, groups of channels have no overlap to compute twice, so this costs almost no cycles.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tosaic.ir import Graph, Node, rebuild, with_axis
from tosaic.ops import Clamp, Concat, Conv, MaxPool, Table
from tosaic.ops.memory import in_place, lifetimes
from tosaic.targets.ethos_u import costs

_MOST_GROUPS = 8
_WORTH_SAVING = 0.1


@dataclass(frozen=True)
class _Chain:
    nodes: list[Node]
    others: int
    """The bytes of everything else that is alive, with the chain's input."""

    def peak(self, depth: int) -> int:
        """With so many channels at a time, each written straight into the whole result."""
        *inner, result = [_bytes(node) for node in self.nodes if not in_place(node)]
        pairs = max(map(sum, zip(inner, [*inner[1:], 0], strict=True)))
        return self.others + result + pairs * depth // self.nodes[0].shape[-1]

    def depths(self) -> range:
        """Widest first, in whole bricks."""
        brick, channels = costs.BRICK, self.nodes[0].shape[-1]
        narrowest = -(-channels // (_MOST_GROUPS * brick)) * brick
        return range(-(-channels // (2 * brick)) * brick, narrowest - 1, -brick)


def tile_channels(graph: Graph) -> Graph:
    """Takes a typed graph, and gives one with the same bits."""
    position = {node: i for i, node in enumerate(graph.nodes)}
    live, lowest = _live_bytes(graph), _live_bytes(graph)
    chains = []
    for nodes in filter(None, (_chain_from(node, graph) for node in graph.nodes)):
        span = slice(position[nodes[0]], position[nodes[-1]] + 1)
        chain = _Chain(nodes, int(live[span.start]) - _bytes(nodes[0]))
        lowest[span] = np.minimum(live[span], chain.peak(chain.depths()[-1]))
        chains.append((chain, live[span].max()))
    floor = lowest.max(initial=0)
    if floor >= (1 - _WORTH_SAVING) * live.max(initial=0):
        return graph
    plans = {
        chain.nodes[-1]: (chain.nodes, next(n for n in chain.depths() if chain.peak(n) <= floor))
        for chain, peak in chains
        if peak > floor
    }
    mapped: dict[Node, Node] = {}

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node:
        mapped[node] = node.reading(inputs)
        if node in plans:
            nodes, depth = plans[node]
            x, starts = mapped[nodes[0].inputs[0]], range(0, node.shape[-1], depth)
            groups = (_for_channels(nodes, x, slice(first, first + depth)) for first in starts)
            mapped[node] = Concat(node.rank - 1)(*groups).typed(node.type)
        return mapped[node]

    return rebuild(graph, visit)


def _chain_from(first: Node, graph: Graph) -> list[Node] | None:
    if not isinstance(first.op, Conv) or first.op.depthwise or first.shape[-1] <= costs.BRICK:
        return None
    nodes = [first]
    while len(users := graph.users[nodes[-1]]) == 1 and nodes[-1] not in graph.outputs:
        op = users[0].op
        if not (isinstance(op, Clamp | Table | MaxPool) or (isinstance(op, Conv) and op.depthwise)):
            break
        nodes += users
    return None if all(map(in_place, nodes[1:])) else nodes


def _for_channels(chain: list[Node], x: Node, rows: slice) -> Node:
    depth = len(range(chain[0].shape[-1])[rows])
    for node in chain:
        op = node.op.channels(rows) if isinstance(node.op, Conv) else node.op
        x = replace(
            node, op=op, inputs=(x,), type=node.type.shaped(with_axis(node.shape, -1, depth))
        )
    return x


def _bytes(node: Node) -> int:
    """Between layers, channels are padded to whole bricks, unless pixels share them."""
    packed = isinstance(node.op, Conv) and node.op.depthwise and node.op.pointwise
    spare = -node.shape[-1] % costs.BRICK if node.inputs and not packed else 0
    return node.type.bytes + node.type.bytes * spare // node.shape[-1]


def _live_bytes(graph: Graph) -> NDArray[np.int64]:
    live = np.zeros(len(graph.nodes), np.int64)
    for node, span in lifetimes(graph).items():
        live[span] += _bytes(node)
    return live
