"""One streamed pass over the samples, in memory that does not grow with their number."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from tosaic.errors import InvalidInput
from tosaic.ir import Graph, Input, Node, evaluate
from tosaic.ops import Clamp, Concat, Constraint
from tosaic.quantize.groups import Group, distinct, find_groups, real_operands

Sample = Sequence[Tensor]

_HELD_SAMPLES = 64
_HELD_BYTES = 64 << 20
_TAIL_VALUES = 1 << 15
"""About how many of a tensor's extremes are kept, on each side."""
_BATCH_VALUES = 1 << 14
"""Small tensors wait until there are this many values, since each reduction has a fixed cost."""
_SUBSAMPLE = 509
_RESTARTS = 32


class Observer:
    """What one tensor held, by channel: its last axis.

    Rows are dealt in turn into a fixed number of slots, each of which keeps its extremes. The rare
    values that decide a range seldom meet in one slot, so the slots hold the tails almost exactly.
    """

    def __init__(self, node: Node) -> None:
        self.depth = node.shape[-1] if node.shape else 1
        self.rows = 0
        self.total = torch.zeros(self.depth)
        self.energy = 0.0
        self.highs = self.lows = torch.empty(0, self.depth)
        self.subsample = torch.empty(0)
        """A few ordinary values."""
        self._slots = min(max(_TAIL_VALUES // self.depth, 16), 1024)
        self._waiting: list[Tensor] = []

    def add(self, value: Tensor) -> None:
        self._waiting.append(value)
        if len(self._waiting) * value.numel() >= _BATCH_VALUES:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        x = torch.stack(self._waiting) if len(self._waiting) > 1 else self._waiting[0]
        x, slots = x.reshape(-1, self.depth).contiguous(), len(self._waiting) * self._slots // 16
        if not self.rows:
            self.subsample = x.flatten()[:: x.numel() // _SUBSAMPLE | 1].clone()
        self._waiting, self.rows, self.total = [], self.rows + len(x), self.total + x.sum(0)
        self.energy += torch.dot(x.flatten(), x.flatten()).item()
        self.highs, self.lows = (
            _dealt(torch.cat([_dealt(x, slots, pick), kept]), self._slots, pick)
            for kept, pick in ((self.highs, torch.amax), (self.lows, torch.amin))
        )

    @cached_property
    def span(self) -> tuple[float, float]:
        return self.lows.min().item(), self.highs.max().item()

    @property
    def power(self) -> float:
        return self.energy / (self.rows * self.depth)


def _dealt(x: Tensor, slots: int, pick: Callable[[Tensor, int], Tensor]) -> Tensor:
    """The extreme of every `slots`-th row, with the rows left over as they are."""
    whole = len(x) // slots * slots
    if whole <= slots:
        return x
    picked = pick(x[:whole].view(-1, slots, x.shape[1]), 0)
    return picked if whole == len(x) else torch.cat([picked, x[whole:]])


@dataclass(frozen=True, eq=False)
class Statistics:
    graph: Graph
    state_count: int
    groups: dict[Node, Group]
    observers: dict[Node, Observer]
    """Of every exit, input and clamp, and what each concatenation and given Constraint reads."""
    count: int
    held: list[Sample]
    """Whole samples from all through the stream, each with the state that it met."""

    def few(self, count: int) -> list[Sample]:
        return self.held[:: max(len(self.held) // count, 1)][:count]

    def split(self) -> tuple["Statistics", list[Sample]]:
        """These statistics without every third held sample, and those samples, if any are spare."""
        if len(self.held) < 6:
            return self, self.held
        kept = [sample for i, sample in enumerate(self.held) if i % 3 != 2]
        return replace(self, held=kept), self.held[2::3]


@torch.no_grad()
def calibrate(graph: Graph, samples: Iterable[Sample], state_count: int) -> Statistics:
    """A sample that leaves out the state takes it from the one before."""
    groups = find_groups(graph, state_count)
    exits = {node for group in distinct(groups) for node in group.exits}
    joins = (
        n
        for n in groups
        if isinstance(n.op, Concat) or (isinstance(n.op, Constraint) and n.op.quant)
    )
    parts = {x for node in joins for x in real_operands(node)}
    observers = {
        node: Observer(node)
        for node in graph.nodes
        if node in exits or node in parts or (node in groups and isinstance(node.op, Input | Clamp))
    }

    def watch(node: Node, value: Tensor) -> Tensor:
        if node in observers:
            observers[node].add(value)
        return value

    room = _HELD_BYTES // max(sum(x.type.bytes for x in graph.inputs), 1)
    room, stride, count = min(max(room, 2), _HELD_SAMPLES), 1, 0
    held: list[Sample] = []
    state: list[Tensor] = []
    for count, given in enumerate(samples, 1):
        # A loader may write its next sample over this one.
        sample = [*(x.clone() for x in given), *state][: len(graph.inputs)]
        if len(given) < len(sample) and count <= _RESTARTS:  # A start is unlike the rest.
            evaluate(graph, [*sample[: len(given)], *held[0][len(given) :]], watch)
        state = evaluate(graph, sample, watch)[len(graph.outputs) - state_count :]
        if (count - 1) % stride == 0:
            held.append(sample)
        if len(held) > room:
            held, stride = held[::2], 2 * stride
    for observer in observers.values():
        observer.flush()
    for node in (n for n in observers if n in exits):
        if not all(abs(end) < 1e30 for end in observers[node].span):
            raise InvalidInput(
                f"{node.origin} gives NaN or infinity on the calibration data",
                "check that the samples are prepared as the model expects",
            )
    return Statistics(graph, state_count, groups, observers, count, held)
