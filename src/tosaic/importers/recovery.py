"""Finds the composites that an exporter wrote out, so that they cost what they cost from PyTorch.

Activation functions need no rule, since any chain of element-wise operators becomes one table.
"""

from collections.abc import Iterator

import torch

from tosaic import ops
from tosaic.importers.building import folded
from tosaic.ir import (
    DType,
    Graph,
    Input,
    Match,
    Node,
    Precision,
    derived_from,
    high_precision,
    raise_precision,
    rewrite,
    rewrite_graph,
)
from tosaic.ir.graph import in_order
from tosaic.ops import Add, Compare, Function, MatMul, Mul, Permute, Reshape, Softmax, Sum, Where
from tosaic.ops.composites.attention import visible_keys
from tosaic.ops.composites.functions import TINY, reciprocal, rsqrt
from tosaic.ops.composites.values import known
from tosaic.ops.normalization import NEGLIGIBLE_LOGIT


def recover_composites(graph: Graph) -> Graph:
    rules = [
        invert_root,
        centre_before_scaling,
        join_softmax,
        guard_empty_rows,
        guard_after_product,
        scale_after_product,
        bound_rounded_softmax,
    ]
    graph = rewrite_graph(graph, rules)
    inside = (node for root in graph.nodes for node in _inside_norm(root))
    return raise_precision(graph, dict.fromkeys(inside, Precision.HIGH))


def _unshaped(x: Node) -> Node:
    return x.inputs[0] if isinstance(x.op, Reshape) else x


def _number(x: Node) -> float | None:
    value = _unshaped(x).value
    return value.item() if value is not None and value.numel() == 1 else None


def _radicand(x: Node) -> Node | None:
    """What `x` is the square root of."""
    match _unshaped(x):
        case Node(Mul(), (v, Node(Function("RSQRT"), (Node(Add(), (same, tiny)),)))):
            return v if same is v and _number(tiny) == TINY else None
    return None


@rewrite(Function)
def invert_root(m: Match[Function]) -> Node | None:
    """1 / sqrt(v) is one function."""
    v = _radicand(m.x) if m.op == reciprocal else None
    return v and ops.reshape(rsqrt(v), m.node.shape)


def _inside_norm(root: Node) -> Iterator[Node]:
    """The nodes of rsqrt(mean(d × d) + epsilon), where d may be x − mean(x). They need 16 bits."""
    if root.op != rsqrt:
        return
    chain = [root, _unshaped(root.inputs[0])]
    while isinstance(chain[-1].op, Add | Mul | ops.Clamp | ops.Maximum) and all(
        _number(x) is not None for x in chain[-1].inputs[1:]
    ):
        chain.append(_unshaped(chain[-1].inputs[0]))
    match chain[-1]:
        case Node(Sum(), (Node(Mul(), (d, same)) as square,)) if d is same:
            yield from (x for x in [*chain, square] if not ops.preserves_scale(x))
            if d.op == Add((1, -1)) and isinstance(_unshaped(d.inputs[1]).op, Sum):
                yield d


@rewrite(Add)
def centre_before_scaling(m: Match[Add]) -> Node | None:
    """Keras writes a norm so that two large terms cancel, which 8 bits cannot bear.

    before:  x × g + (offset − mean × g), where g is rsqrt(…), or that times a gain
    after:   (x − mean) × rsqrt(…) × gain + offset
    """
    match m.node:
        case Node(
            Add((1, 1)),
            (Node(Mul(), (x, g)), Node(Add((1, -1)), (offset, Node(Mul(), (mean, same))))),
        ) if g is same and isinstance(_unshaped(mean).op, Sum):
            factor, *gain = g.inputs if g.op == Mul() else [g]
            if factor.op == rsqrt:
                y = ops.mul(ops.sub(x, mean), factor)
                return ops.add(ops.mul(y, *gain) if gain else y, offset)
    return None


@rewrite(Mul)
def join_softmax(m: Match[Mul]) -> Node | None:
    """exp(x) / sum(exp(x)), whether or not the largest element was taken from x first."""
    match m.node:
        case Node(
            Mul(1),
            (
                Node(Function("EXP"), (x,)) as weights,
                Node(Function("RECIPROCAL"), (Node(Sum((axis,), 1), (same,)),)),
            ),
        ) if same is weights:
            match x:
                case Node(Add((1, -1)), (y, Node(ops.ReduceMax(axes), (other,)))):
                    x = y if other is y and axes == (axis,) else x
            return Softmax(axis)(x)
    return None


@rewrite(Where)
def guard_empty_rows(m: Match[Where]) -> Node | None:
    """where(isnan(p), 0, p) stands for "a query that sees no key gives zeros". Ints have no NaN."""
    condition, zero, p = m.inputs
    match condition:
        case Node(Compare("EQUAL"), (Node(Compare("EQUAL"), (a, b)), false)):
            if isinstance(p.op, Softmax) and a is b is p and _number(false) == _number(zero) == 0:
                seen = visible_keys(p.inputs[0])
                return p if seen is None else _unless_empty(seen, p)
    return None


def _unless_empty(seen: Node, p: Node) -> Node:
    assert isinstance(p.op, Softmax)
    rows = ops.largest(seen, [p.op.axis])
    if any(isinstance(x.op, Input) for x in in_order([rows])):
        return ops.where(rows, p, 0)
    rows = folded(rows)
    return p if known(rows, "mask").all() else ops.where(rows, p, 0)


@rewrite(MatMul)
def guard_after_product(m: Match[MatMul]) -> Node | None:
    """Rows of zeros give rows of zeros, and softmax is cheaper right before its product."""
    match _unshaped(m.x):
        case Node(Where(), (rows, Node(Softmax()) as p, zero)) if _number(zero) == 0:
            if rows.shape[-1] == 1 and p.shape[-1] == m.x.shape[-1]:
                y = ops.reshape(m.op(ops.reshape(p, m.x.shape), m.inputs[1]), (*p.shape[:-1], -1))
                return ops.reshape(ops.where(rows, y, 0), m.node.shape)
    return None


@rewrite(MatMul)
def scale_after_product(m: Match[MatMul]) -> Node | None:
    """PyTorch's exporters scale both the queries and the keys. In the product, that is free."""
    for i, operand in enumerate(m.inputs):
        moves = []
        while isinstance(operand.op, Reshape | Permute | ops.Take):
            moves.append(operand)
            operand = operand.inputs[0]
        by = _number(operand.inputs[1]) if operand.op == Mul() else None
        if by is None or not 0 < by < torch.inf or operand.dtype is not DType.FLOAT32:
            continue
        x = operand.inputs[0]
        for move in reversed(moves):
            with derived_from(move):
                x = move.op(x)
        return MatMul(m.op.gain * by)(*m.inputs[:i], x, *m.inputs[i + 1 :])
    return None


@rewrite(ops.FakeQuant)
def bound_rounded_softmax(m: Match[ops.FakeQuant]) -> Node | None:
    """The exponentials sum to 1 or more. Saying so lets every scale follow from the given ones."""
    p = _unshaped(m.x)
    if not isinstance(p.op, Softmax):
        return None
    source = p.inputs[0]
    while not isinstance(source.op, ops.FakeQuant):
        varying = [x for x in source.inputs if _number(x) is None]
        if not (ops.preserves_scale(source) and varying) and len(varying) != 1:
            return None  # It may hold a mask, which has still to be recognised.
        source = varying[0]
    with derived_from(p):
        with high_precision():
            weights = p.op.weights(p.inputs[0], NEGLIGIBLE_LOGIT)
            mass = ops.Clamp(low=1.0)(ops.total(weights, [p.op.axis]))
        return m.op(ops.reshape(ops.div(weights, mass), m.x.shape))
