"""Which tensors must have 16 bits, and which may."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import or_

from tosaic.ir import DType, Graph, Node
from tosaic.ops import Add, Masked, MatMul, Mul, Pointwise, Sum, Table
from tosaic.quantize.groups import Group, distinct, partition, preserves_scale, real_operands
from tosaic.quantize.settings import Settings
from tosaic.quantize.statistics import Statistics

_FAR_SMALLER = 32


@dataclass(frozen=True)
class Widths:
    wide: frozenset[Group]
    optional: list[list[Group]]
    """Sets of 8-bit groups, each of which is best widened all at once."""
    summed: list[Node]
    """16-bit products that are only summed, and so may have 32 bits: the squares in a norm."""
    narrow_ports: frozenset[Group]
    """The groups whose ports have 8 bits, even if the rest has 16."""


def find_widths(statistics: Statistics, asked: dict[Node, DType], settings: Settings) -> Widths:
    graph, groups = statistics.graph, statistics.groups
    drifting = _accumulators(statistics)
    wide, free, narrow_ports = set(), [], set()
    for group in distinct(groups):
        users = [user for node in group.exits for user in graph.users[node]]
        wishes = {asked.get(node) for node in (*group.members, *users)}
        wish = next((dtype for dtype in (DType.INT16, DType.INT8) if dtype in wishes), None)
        dtype = group.dtype or wish or settings.precision
        inside = users and any(
            node.origin.wide and not preserves_scale(node) for node in group.sources
        )
        masked = any(isinstance(node.op, Masked) for node in group.sources)
        kept = group.is_port and dtype is DType.INT8 and not settings.widen_ports
        if kept:
            narrow_ports.add(group)
        if dtype is DType.INT16 or masked or (not group.dtype and (inside or group in drifting)):
            wide.add(group)
        elif not (group.dtype or wish or kept):
            free.append(group)

    # Vela fuses the rescaling of operands only if they have one width.
    operands = [(groups[a], groups[b]) for a, b in _operand_pairs(graph)]
    for fellows in partition([*wide, *free], operands):
        if not wide.isdisjoint(fellows):
            wide.update(fellows)
    tables = [n for n in groups if isinstance(n.op, Table) and n.inputs[0] in groups]
    ties = [*operands, *((groups[table], groups[table.inputs[0]]) for table in tables)]
    optional = partition((group for group in free if group not in wide), ties)
    if settings.spare_sram and settings.care_db <= 0:
        small = max((node.size for node in groups), default=0) / _FAR_SMALLER
        optional = [gs for gs in optional if all(n.size <= small for g in gs for n in g.members)]
    summed = [node for node in groups if groups[node] in wide and is_only_summed(node, graph)]
    return Widths(frozenset(wide), optional, summed, frozenset(narrow_ports))


def is_only_summed(node: Node, graph: Graph) -> bool:
    product = isinstance(node.op, Mul) and len(real_operands(node)) == 2
    summed = all(isinstance(user.op, Sum) for user in graph.users[node])
    return product and summed and node not in graph.outputs


def _accumulators(statistics: Statistics) -> set[Group]:
    """State that is computed from itself, in which rounding errors would add up."""
    graph, groups = statistics.graph, statistics.groups
    state = [x for x in graph.inputs[::-1][: statistics.state_count] if x in groups]
    pasts = {node: 1 << i for i, node in enumerate(state)}
    for node in graph.nodes if state else ():
        pasts[node] = reduce(or_, (pasts[x] for x in node.inputs), pasts.get(node, 0))
    return {
        groups[x]
        for i, x in enumerate(state)
        if any(
            n.inputs and pasts[n] >> i & 1 and not _selects(n, groups) for n in groups[x].sources
        )
    }


def _selects(node: Node, groups: dict[Node, Group]) -> bool:
    """Whether a node is part of a `where`: a product with a mask, or a sum of such on one scale."""
    if isinstance(node.op, Mul):
        return any(y.dtype is DType.BOOL for x in node.inputs for y in x.inputs)
    return isinstance(node.op, Add) and all(groups.get(x) is groups[node] for x in node.inputs)


def _operand_pairs(graph: Graph) -> Iterator[tuple[Node, Node]]:
    for node in graph.nodes:
        if isinstance(node.op, Pointwise | MatMul) and len(pair := real_operands(node)) == 2:
            yield pair[0], pair[1]
