"""Layout for the whole graph.

A permute or a reshape moves nothing: it only changes a view. Each operator then works in the order
in which its largest operand already lies, and elements move only where no such order will do.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tosaic.ir import Graph, Input, Node, Shape, inverse, located, unsupported
from tosaic.ops import (
    AlongAxis,
    Constraint,
    Conv,
    Permute,
    Pointwise,
    Reduce,
    Reshape,
)
from tosaic.ops.window import as_image
from tosaic.passes.layout.frame import Frame
from tosaic.passes.layout.view import View
from tosaic.targets.ethos_u import limits

Order = tuple[int, ...]


@dataclass(frozen=True)
class Arranged:
    """A graph whose ports hold the model's axes in the given orders."""

    graph: Graph
    inputs: tuple[Order, ...]
    outputs: tuple[Order, ...]

    @property
    def elements_moved(self) -> int:
        return sum(node.size for node in self.graph.nodes if isinstance(node.op, Permute))


def arrange_ports(
    graph: Graph, channels_last: bool, state_count: int, given: Mapping[int, Order] | None = None
) -> Arranged:
    """Lays the graph out, with channels last in each port that may have them so and gains by it.

    State never leaves the device, so it always may. Some inputs' orders may be `given`.
    """
    first_state = len(graph.inputs) - state_count
    free = [
        i for i, x in enumerate(graph.inputs) if x.rank > 2 and (channels_last or i >= first_state)
    ]

    def attempt(last: set[int]) -> Arranged:
        orders = [_order(x.rank, i in last) for i, x in enumerate(graph.inputs)]
        orders = [(given or {}).get(i, order) for i, order in enumerate(orders)]
        return _arrange(graph, orders, channels_last, orders[first_state:])

    last = {i for i in free if graph.inputs[i].rank > 3}
    best = attempt(last)
    for i in free:
        if (
            best.elements_moved
            and (other := attempt(last ^ {i})).elements_moved < best.elements_moved
        ):
            best, last = other, last ^ {i}
    return best


def arrange(graph: Graph) -> Graph:
    """Lays the graph out again, behind the same ports."""
    return _arrange(graph, [_order(x.rank, False) for x in graph.inputs], False, []).graph


def _order(rank: int, channels_last: bool) -> Order:
    return (0, *range(2, rank), 1) if channels_last else tuple(range(rank))


def _permuted(shape: Shape, order: Order) -> Shape:
    return tuple(shape[axis] for axis in order) or (1,)


def _port_shape(shape: Shape, order: Order) -> Shape:
    """Axes past TOSA's limit join the first."""
    shape, spare = _permuted(shape, order), max(len(shape) - limits.MAX_RANK, 0)
    return (math.prod(shape[: spare + 1]), *shape[spare + 1 :])


def _arrange(graph: Graph, orders: Sequence[Order], free: bool, state: Sequence[Order]) -> Arranged:
    views: dict[Node, View] = {}
    inputs = []
    for x, order in zip(graph.inputs, orders, strict=True):
        assert isinstance(x.op, Input)
        with located(x.origin):
            inputs.append(Input(x.op.name, x.type.shaped(_port_shape(x.shape, order)))())
        views[x] = View.of(inputs[-1]).permuted(_permuted(x.shape, order), inverse(order))
    for node in graph.nodes[len(inputs) :]:
        with located(node.origin):
            views[node] = _place(node, [views[x] for x in node.inputs])

    outputs, chosen = [], []
    for i, y in enumerate(graph.outputs, len(state) - len(graph.outputs)):
        options = [_order(y.rank, last) for last in (y.rank > 3, y.rank == 3)] if y.rank > 2 else []
        options = [state[i]] if i >= 0 else options if free and options else [_order(y.rank, False)]
        with located(y.origin):
            moves = {order: views[y].permuted(y.shape, order) for order in options}
            order = min(options, key=lambda order: len(moves[order].runs))
            outputs.append(moves[order].stored(_port_shape(y.shape, order)))
        chosen.append(order)
    return Arranged(Graph(tuple(inputs), tuple(outputs)), tuple(orders), tuple(chosen))


def _place(node: Node, views: list[View]) -> View:
    match op := node.op:
        case Reshape():
            return views[0]
        case Permute():
            return views[0].permuted(node.inputs[0].shape, op.order)
        case Conv():
            return _place_convolution(op, node, views[0])
        case Pointwise() | AlongAxis() | Reduce():
            return _place_anywhere(op, node, views)
    operands = (view.stored(x.shape) for view, x in zip(views, node.inputs, strict=True))
    return View.of(op(*operands) if views else node)


def _place_anywhere(op: Pointwise | AlongAxis | Reduce, node: Node, views: list[View]) -> View:
    def claim(i: int) -> tuple[bool, int, bool, int]:
        source = views[i].node
        computed = bool((source.inputs[0] if isinstance(source.op, Constraint) else source).inputs)
        return source.value is None, source.size, computed, -len(views[i].runs)

    lead = max(range(len(views)), key=claim)
    shapes = [x.shape for x in node.inputs]
    own = [op.axis] if isinstance(op, AlongAxis) else op.axes if isinstance(op, Reduce) else []
    kinds = [(axis in own, *(s[axis] == n for s in shapes)) for axis, n in enumerate(node.shape)]
    grown = [axis for axis, n in enumerate(node.shape) if n > 1 or axis in own]
    frame = Frame.around(views[lead], shapes[lead], kinds, grown)
    if isinstance(op, AlongAxis):
        frame = frame.with_whole(op.axis)
    if len(frame.factors) > limits.MAX_RANK:
        frame = replace(frame, factors=tuple(sorted(frame.factors)))
    if isinstance(op, AlongAxis):
        op = replace(op, axis=frame.axes(op.axis)[0])
    elif isinstance(op, Reduce):
        op = replace(op, axes=tuple(sorted({i for axis in op.axes for i in frame.axes(axis)})))
    result = op(*map(frame.enter, views, shapes))
    if result.rank > limits.MAX_RANK:
        raise unsupported(
            f"this needs {result.rank} separate axes, and TOSA allows {limits.MAX_RANK}",
            "permute the tensors so that axes which broadcast or reduce alike are neighbours",
        )
    return frame.leave(result, node.shape)


def _place_convolution(op: Conv, node: Node, view: View) -> View:
    shape = node.inputs[0].shape
    kinds = [axis == len(shape) - 1 for axis in range(len(shape))]
    grown = [len(shape) - 1] if op.pointwise else range(len(shape))
    frame = Frame.around(view, shape, kinds, grown).with_channels_last(not op.pointwise)
    if (order := frame.channel_order()) is not None:
        if op.depthwise:
            op = replace(op, weight=op.weight[order], bias=op.bias[order])
        else:
            op = replace(op, weight=op.weight[..., order])
    held = view.node.shape if view.node.shape[-1] == shape[-1] else shape
    result = op(frame.enter(view, shape, as_image(held) if op.pointwise else shape))
    if not op.depthwise:
        frame = frame.with_whole(len(shape) - 1)
    return frame.leave(result, node.shape)
