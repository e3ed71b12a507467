"""The one rewrite driver. Rules are pure; order, repetition, origins and dead nodes live here."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from tosaic.errors import Obstacle, Unsupported
from tosaic.ir.graph import Graph, Input, Node, Op, derived_from, in_order
from tosaic.ir.precision import Precision

OpT = TypeVar("OpT", bound=Op, covariant=True)
_MAX_SWEEPS = 200

_Users = Counter[Op | None]
"""The operators that read a node; None stands for the graph's caller."""


@dataclass(frozen=True)
class Match(Generic[OpT]):
    """A node offered to a rule."""

    op: OpT
    node: Node
    _users: dict[Node, _Users]

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.node.inputs

    @property
    def x(self) -> Node:
        return self.node.inputs[0]

    def users(self, node: Node) -> list[Op | None]:
        return list(self._users[node].elements())

    def single_use(self, *nodes: Node) -> bool:
        """Whether each node has one user, so that absorbing it repeats no work."""
        return all(len(self._users[n]) == 1 == self._users[n].total() for n in nodes)


@dataclass(frozen=True)
class Rule:
    kinds: tuple[type[Op], ...]
    function: Callable[..., Node | None]
    arguments: tuple[object, ...] = ()

    def given(self, *arguments: object) -> "Rule":
        """Supplies what the rule takes after its match, such as the target."""
        return replace(self, arguments=arguments)


def rewrite(*kinds: type[Op]) -> Callable[[Callable[..., Node | None]], Rule]:
    """Declares a rule: a function from a Match to a replacement, or to None."""
    return lambda function: Rule(kinds, function)


def rebuild(graph: Graph, visit: Callable[[Node, tuple[Node, ...]], Node]) -> Graph:
    """Maps every node once, given its mapped operands, and reports all obstacles together."""
    mapped: dict[Node, Node] = {}
    obstacles: list[Obstacle] = []
    for node in graph.nodes:
        with derived_from(node):
            try:
                mapped[node] = visit(node, tuple(mapped[x] for x in node.inputs))
            except Unsupported as error:
                obstacles += error.obstacles
                mapped[node] = Input("unsupported", node.type)()
    if obstacles:
        raise Unsupported(obstacles)
    return graph.between((mapped[x] for x in graph.inputs), (mapped[y] for y in graph.outputs))


def raise_precision(graph: Graph, wanted: Mapping[Node, Precision]) -> Graph:
    """Gives each node at least the precision that `wanted` has for it."""

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node:
        if wanted.get(node, node.precision) > node.precision:
            return replace(node, inputs=inputs, precision=wanted[node])
        return node.reading(inputs)

    return rebuild(graph, visit) if wanted else graph


def rewrite_graph(
    graph: Graph, rules: Sequence[Rule], share: Callable[[Op], bool] = lambda op: True
) -> Graph:
    """Applies rules until none fires, and merges equal nodes whose operator may be shared."""
    for _ in range(_MAX_SWEEPS):
        sweep = _Sweep(graph, rules, share)
        graph = raise_precision(rebuild(graph, sweep.visit), sweep.promoted)
        if not sweep.fired:
            return graph
    raise RuntimeError(f"these rules undo each other: {sorted(sweep.fired)}")


class _Sweep:
    """One pass in order, which keeps count of each node's users as the graph changes."""

    def __init__(self, graph: Graph, rules: Sequence[Rule], share: Callable[[Op], bool]) -> None:
        self.fired: set[str] = set()
        self.promoted: dict[Node, Precision] = {}
        """Each node that stands in for an equal one of a higher precision."""
        self._rules, self._share = rules, share
        self._rules_by_kind: dict[type[Op], list[Rule]] = {}
        self._equal: dict[Any, Node] = {}
        self._users: dict[Node, _Users] = {
            node: Counter(user.op for user in users) for node, users in graph.users.items()
        }
        for output in graph.outputs:
            self._users[output][None] += 1

    def visit(self, old: Node, inputs: tuple[Node, ...]) -> Node:
        node = old.reading(inputs)
        self._users[node] = self._users.pop(old)
        for _ in range(_MAX_SWEEPS):  # What is left waits for the next sweep, so a cycle shows.
            if (replacement := self._apply_first_rule(node)) is None:
                break
            node = self._substitute(node, replacement)
        if node.inputs and self._share(node.op):
            key = (node.op, node.inputs, node.type)
            twin = self._equal.setdefault(key, node)
            if twin is not node and twin in self._users:
                self.fired.add("sharing")
                if node.precision > self.promoted.get(twin, twin.precision):
                    self.promoted[twin] = node.precision
                return self._substitute(node, twin)
        return node

    def _apply_first_rule(self, node: Node) -> Node | None:
        kind = type(node.op)
        if kind not in self._rules_by_kind:
            self._rules_by_kind[kind] = [r for r in self._rules if issubclass(kind, r.kinds)]
        for rule in self._rules_by_kind[kind]:
            result = rule.function(Match(node.op, node, self._users), *rule.arguments)
            if result is not None and result is not node:
                name = rule.function.__name__
                if (result.shape, result.dtype) != (node.shape, node.dtype):
                    raise TypeError(f"{name} turned {node.type} into {result.type}")
                self.fired.add(name)
                return result
        return None

    def _substitute(self, node: Node, replacement: Node) -> Node:
        for fresh in in_order([replacement], known=self._users):
            self._users[fresh] = Counter()
            for operand in fresh.inputs:
                self._users[operand][fresh.op] += 1
        self._users[replacement].update(self._users[node])
        dead = [node]
        while dead:
            gone = dead.pop()
            del self._users[gone]
            for operand in gone.inputs:
                users = self._users[operand]
                users[gone.op] -= 1
                if not users[gone.op]:
                    del users[gone.op]
                if not users:
                    dead.append(operand)
        return replacement
