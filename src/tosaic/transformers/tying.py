"""Lets the output layer read the table of embeddings that it is tied to, and keep no weights.

Vela compresses weights into an order in which no row can be looked up. So the table stays plain,
and the NPU multiplies by it as by any other tensor. That takes longer, since it reads more bytes.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tosaic.errors import InvalidInput
from tosaic.ir import DType, Graph, Module, Node, constant, rebuild
from tosaic.ops import Constraint, Conv, Gather, MatMul, expand, mul, permute, reshape, total
from tosaic.transformers.residual import is_lookup

_GROUP = 64
"""The channels that Ethos-U85 reads at a time. In longer rows, half of each burst is unused."""
_SAME = 1e-3
"""Of the weights' norm. Folding a norm and a rotation into them moves them by about 1e-6."""


@dataclass(frozen=True)
class _Table:
    """In groups of channels, as [groups, rows, channels], with a scale for each row of a group."""

    whole: Tensor
    scales: Tensor

    @staticmethod
    def of(rows: Tensor) -> "_Table":
        groups = torch.stack(rows.split(math.gcd(rows.shape[1], _GROUP), 1))
        scales = (groups.abs().amax(2, keepdim=True) / DType.INT8.max).clamp(min=1e-30)
        return _Table((groups / scales).round_(), scales)


def share_embedding(module: Module) -> Module:
    """The CPU stores the table that it looks up as the very bytes that the NPU multiplies by."""
    rows, head, projection = _tied(module.graph)
    table = _Table.of(rows)
    groups = len(table.whole)
    whole, scales, real = map(constant, (table.whole, table.scales, table.whole * table.scales))
    narrow = Constraint(DType.INT8)

    def rewrite(graph: Graph) -> Graph:
        def visit(node: Node, inputs: tuple[Node, ...]) -> Node:
            if is_lookup(node) and _rows_of(node).data_ptr() == rows.data_ptr():
                parts = Gather()(real, expand(inputs[1], (groups, inputs[1].size)))
                return reshape(permute(parts, (1, 0, 2)), node.shape)
            if node.op is not head:
                return node.reading(inputs)
            x = reshape(narrow(projection(*inputs)), (1, -1, rows.shape[1]))
            if graph.stands_for:  # It only calibrates, and on many tokens at once.
                return reshape(MatMul(transposed=True)(x, constant(rows[None])), node.shape)
            parts = MatMul(transposed=True)(whole, reshape(x, (groups, 1, -1)))
            return reshape(total(mul(parts, scales), [0]), node.shape)

        return rebuild(graph, visit)

    return module.map(rewrite)


def _tied(graph: Graph) -> tuple[Tensor, Conv, Conv]:
    """A table, and a layer that is a projection followed by a product with that table."""
    tables = [_rows_of(node) for node in graph.nodes if is_lookup(node)]
    for head in dict.fromkeys(node.op for node in graph.nodes if isinstance(node.op, Conv)):
        weight = head.weight.flatten(1)
        if (rows := next((x for x in tables if x.shape == weight.shape), None)) is None:
            continue
        wanted, basis = torch.cat([weight, head.bias[:, None]], 1).double(), rows.double()
        solved = torch.linalg.pinv(basis.T @ basis, hermitian=True) @ (basis.T @ wanted)
        if (basis @ solved - wanted).norm() < _SAME * wanted.norm():
            solved = solved.float()
            return rows, head, Conv(solved[:, None, None, :-1].contiguous(), solved[:, -1].clone())
    cause = "the model's output layer is not tied to its embedding"
    raise InvalidInput(cause, "leave share_embedding off")


def _rows_of(lookup: Node) -> Tensor:
    table = lookup.inputs[0].value
    assert table is not None
    return table[0]
