"""Rotates a transformer's residual stream, in the weights of the layers that write and read it.

A norm does not notice a rotation, and one spreads the few very large channels over all the others.
The normalised stream then fits 8 bits, which the NPU reads twice as fast as 16, and the weights
lose their outliers too. See QuaRot (Ashkboos et al., 2024).
"""

import math
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from tosaic.ir import DType, Graph, Match, Module, Node, constant, rebuild, rewrite, rewrite_graph
from tosaic.ops import Add, Constraint, Conv, Gather, Mul, Reshape, Sum, Take, reshape
from tosaic.passes import algebra, linear
from tosaic.passes.sharing import share_convolutions
from tosaic.quantize.dynamic_range import is_square


def rotate_residual(module: Module, depth: int, narrow: bool) -> Module:
    """Folds norms' gains into the layers, and rotates if every function's stream can be rotated.

    With `narrow`, the layers that read a rotated stream take it at 8 bits.
    """
    rules = [*algebra.RULES, _reshape_afterwards, *_FOLDING]
    folded = share_convolutions(module.map(lambda graph: rewrite_graph(graph, rules)))
    graph = folded.graph
    if not (stream := _stream(graph, depth)):
        return folded
    matrix = _rotation(depth)

    @cache
    def turned(conv: Conv, reads: bool, writes: bool) -> Conv:
        weight, bias = conv.weight.flatten(1), conv.bias
        weight = weight @ matrix if reads else weight
        weight, bias = (matrix.T @ weight, bias @ matrix) if writes else (weight, bias)
        return Conv(weight[:, None, None], bias)

    tables: dict[tuple[int, torch.Size], Tensor] = {}
    narrowed = cache(lambda x: Constraint(DType.INT8)(x) if narrow else x)

    def rotated(x: Node) -> Node:
        assert x.value is not None
        if (key := (x.value.data_ptr(), x.value.shape)) not in tables:
            tables[key] = x.value @ matrix
        return constant(tables[key])

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node:
        if isinstance(node.op, Conv) and (node in stream or node.inputs[0] in stream):
            reads = node.inputs[0] in stream
            x = narrowed(inputs[0]) if reads else inputs[0]
            return replace(node, op=turned(node.op, reads, node in stream), inputs=(x,))
        if node in stream:
            inputs = tuple(rotated(x) if _is_rows(x, depth) else x for x in inputs)
        result = node.reading(inputs)
        # A rotated embedding has no outliers either, so its table has 8 bits.
        return Constraint(DType.INT8)(result) if node in stream and is_lookup(node) else result

    return folded.with_graph(rebuild(graph, visit))


@rewrite(Conv)
def _reshape_afterwards(m: Match[Conv]) -> Node | None:
    """Brings a linear layer next to the gain of the norm before it."""
    if not (m.op.pointwise and isinstance(m.x.op, Reshape)):
        return None
    (source,) = m.x.inputs
    return reshape(m.op(source), m.node.shape) if source.shape[-1:] == m.x.shape[-1:] else None


_FOLDING = (linear.channel_arithmetic_to_convolution, linear.merge_into_next)


def _stream(graph: Graph, depth: int) -> set[Node]:
    """The embeddings and all that is added to them, if nothing there can tell channels apart."""
    stream: set[Node] = set()
    waiting = [node for node in graph.nodes if is_lookup(node) and node.shape[-1] == depth]
    while waiting:
        if (node := waiting.pop()) in stream:
            continue
        stream.add(node)
        if _passes(node, depth):
            waiting += [x for x in node.inputs if x.value is None and x.shape[-1] == depth]
        elif not (_is_linear(node) or is_lookup(node)):
            return set()
        for user in graph.users[node]:
            if _passes(user, depth):
                waiting.append(user)
            elif not (_is_linear(user) or _is_invariant(user, graph)):
                return set()
    return stream if stream.isdisjoint(graph.outputs) else set()


def _passes(node: Node, depth: int) -> bool:
    """Whether a rotation of the operands is one of the result. It leaves a row of ones alone."""
    match node.op:
        case Add() | Reshape():
            keeps = isinstance(node.op, Add) or node.inputs[0].shape[-1:] == (depth,)
        case Mul():
            keeps = any(x.shape[-1] == 1 for x in node.inputs)
        case Take(axis):
            keeps = axis != node.rank - 1
        case _:
            return False
    return keeps and node.shape[-1:] == (depth,)


def _is_invariant(node: Node, graph: Graph) -> bool:
    """A sum of the channels, or of their squares."""
    sums = graph.users[node] if is_square(node) and node not in graph.outputs else [node]
    return all(isinstance(x.op, Sum) and x.rank - 1 in x.op.axes for x in sums)


def _is_linear(node: Node) -> bool:
    return isinstance(node.op, Conv) and node.op.pointwise and not node.op.depthwise


def is_lookup(node: Node) -> bool:
    return isinstance(node.op, Gather) and node.inputs[0].value is not None


def _is_rows(x: Node, depth: int) -> bool:
    return x.value is not None and x.dtype is DType.FLOAT32 and x.shape[-1] == depth


def _rotation(depth: int) -> Tensor:
    """Orthogonal, with entries of like size, and with the row of ones fixed for LayerNorm's mean.

    A cosine transform stands in for Hadamard's, which few sizes have.
    """
    index, generator = torch.arange(depth).double(), torch.Generator().manual_seed(0)
    cosines = torch.cos(math.pi / depth * torch.outer(index + 0.5, index + 0.5))
    signs = torch.randint(2, (depth, 1), generator=generator) * 2 - 1
    matrix = signs * cosines * math.sqrt(2 / depth)
    normal = torch.nn.functional.normalize(matrix.sum(0) - 1, dim=0)  # Householder's reflection.
    return (matrix - 2 * torch.outer(matrix @ normal, normal)).float()
