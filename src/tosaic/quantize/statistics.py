"""One streamed pass over the samples."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tosaic.errors import InvalidInput
from tosaic.ir import Graph, Node, evaluate
from tosaic.ops import Masked


@dataclass
class Statistics:
    state_count: int
    ranges: dict[Node, tuple[float, float]]
    held: list[Sequence[Tensor]]
    """A few whole samples, with the state that each met."""


@torch.no_grad()
def calibrate(graph: Graph, samples: Iterable[Sequence[Tensor]], state_count: int) -> Statistics:
    result = Statistics(state_count, {}, [])

    def watch(node: Node, value: Tensor) -> Tensor:
        seen = value.float()
        if not seen.isfinite().all() and node.value is None:
            raise InvalidInput(f"{node.origin} gives NaN or infinity", "check the samples")
        seen = seen.where(seen > Masked.HIDDEN / 2, 0).nan_to_num(0, 0, 0)
        low, high = result.ranges.get(node, (0.0, 0.0))
        result.ranges[node] = min(low, seen.min().item()), max(high, seen.max().item())
        return value

    state: list[Tensor] = []
    for given in samples:
        sample = [*given[: len(given) - len(state)], *state]
        state = evaluate(graph, sample, watch)[len(graph.outputs) - state_count :]
        result.held += [sample][: 2 - len(result.held)]
    return result
