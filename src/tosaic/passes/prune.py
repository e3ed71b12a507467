"""Computes only the part of each tensor that something reads.

A classifier that keeps one token, or a head that keeps a few channels, then pays for no others.
What is needed flows backwards as a box: one range for each axis.
"""

import math

from tosaic.ir import Graph, Node, Shape, rebuild
from tosaic.ir.loop import Last, Stacked
from tosaic.ops import (
    AlongAxis,
    Constraint,
    Conv,
    MatMul,
    Permute,
    Pointwise,
    Reduce,
    Reshape,
    Take,
    narrow,
    reshape,
    take,
)

Box = tuple[range, ...]


def prune(graph: Graph) -> Graph:
    needed = {node: _whole(node.shape) for node in graph.outputs}
    plans: dict[Node, tuple[Box, list[Box]]] = {}
    for node in reversed(graph.nodes):
        plans[node] = _plan(node, needed.get(node, ()))
        for x, box in zip(node.inputs, plans[node][1], strict=True):
            needed[x] = tuple(
                range(min(a.start, b.start), max(a.stop, b.stop))
                for a, b in zip(box, needed.get(x, box), strict=True)
            )

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node:
        box, reads = plans[node]
        if box == _whole(node.shape) and all(
            a.shape == b.shape for a, b in zip(inputs, node.inputs, strict=True)
        ):
            return node.reading(inputs)
        parts = [
            _crop(x, plans[old][0], read)
            for x, old, read in zip(inputs, node.inputs, reads, strict=True)
        ]
        match op := node.op:
            case Reshape():
                return reshape(parts[0], [len(span) for span in box])
            case Take():
                first = reads[0][op.axis].start
                return take(parts[0], op.axis, [op.indices[i] - first for i in box[op.axis]])
            case Stacked() if len(box[0]) < node.shape[0]:
                return Last(op.loop, len(parts) - 1)(*parts)
            case Conv() if len(box[-1]) < node.shape[-1]:
                return op.channels(slice(box[-1].start, box[-1].stop))(*parts)
        return op(*parts)

    return rebuild(graph, visit)


def _whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def _crop(x: Node, held: Box, wanted: Box) -> Node:
    for axis, (have, want) in enumerate(zip(held, wanted, strict=True)):
        x = narrow(x, axis, want.start - have.start, len(want))
    return x


def _plan(node: Node, box: Box) -> tuple[Box, list[Box]]:
    """The least that a node can compute to cover `box`, and what it then reads of each operand."""
    shapes = [x.shape for x in node.inputs]
    if isinstance(node.op, Stacked):
        whole, rows = _whole(node.shape), shapes[-1][0]
        last = whole[0][node.op.loop.turns[-1] * rows :][:rows]
        suffices = box[0][0] in last and box[0][-1] in last
        return (last, *whole[1:]) if suffices else whole, list(map(_whole, shapes))
    links = _links(node)
    free = {axis for link in links for axis in link}
    if isinstance(node.op, Conv):
        free.add(node.rank - 1)
    box = tuple(box[axis] if axis in free else range(n) for axis, n in enumerate(node.shape))
    reads = [list(_whole(shape)) for shape in shapes]
    for read, link in zip(reads, links, strict=False):
        for axis, theirs in link.items():
            read[theirs] = box[axis]
    if isinstance(op := node.op, Take):
        taken = op.indices[box[op.axis].start : box[op.axis].stop]
        reads[0][op.axis] = range(min(taken), max(taken) + 1)
    return box, [tuple(read) for read in reads]


def _links(node: Node) -> list[dict[int, int]]:
    """For each operand, the result's axes that pass straight through from one of its own."""
    shape, axes = node.shape, range(node.rank)
    match op := node.op:
        case Constraint():
            return []
        case Pointwise():
            return [{a: a for a in axes if x.shape[a] == shape[a]} for x in node.inputs]
        case AlongAxis():
            return [{a: a for a in axes if a != op.axis or isinstance(op, Take)}] * len(node.inputs)
        case Reduce():
            return [{a: a for a in axes if a not in op.axes}]
        case Permute():
            return [dict(enumerate(op.order))]
        case Reshape():
            old = node.inputs[0].shape
            places = {(math.prod(old[:a]), n): a for a, n in enumerate(old) if n > 1}
            keys = {a: (math.prod(shape[:a]), shape[a]) for a in axes}
            return [{a: places[key] for a, key in keys.items() if key in places}]
        case Conv():
            passes = [op.pointwise] * (node.rank - 1) + [op.depthwise]
            return [{a: a for a in axes if passes[a]}]
        case MatMul():
            return [{0: 0, 1: 1}, {0: 0, 2: 1 if op.transposed else 2}]
    return []
