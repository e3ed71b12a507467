"""The scales of weights that arrive quantised.

Passes slice, shuffle, pad and scale weights, and each row stays whole multiples of one step. So the
step is read back from the row, and no pass has to carry it.
"""

import warnings
from dataclasses import replace

import torch
from torch import Tensor

from tosaic.errors import TosaicWarning
from tosaic.ir import DType, Graph, Node, rebuild
from tosaic.ops import Conv, FakeQuant

_COUNTS = torch.arange(1, 256)
"""The steps that a row's largest weight may be from zero. Over 128 takes a zero point."""
_SLACK = 5e-4
"""In steps: more than float32 loses, and less than two fractions of such counts can differ."""


def arrives_quantised(graph: Graph) -> bool:
    return any(isinstance(node.op, FakeQuant) for node in graph.nodes)


def keep_weight_scales(graph: Graph) -> Graph:
    def visit(node: Node, inputs: tuple[Node, ...]) -> Node:
        if not isinstance(conv := node.op, Conv):
            return node.reading(inputs)
        rows = conv.weight.flatten(1)
        largest = rows.abs().amax(1)
        counts = _step_counts(rows / largest.where(largest > 0, 1)[:, None])
        if counts is None:
            return node.reading(inputs)
        # Any step holds a row of equal weights, and a fine one suits the bias.
        scale = largest / counts.where(counts > 1, DType.INT8.max)
        if (counts > 128).any() or (rows.amax(1) > (DType.INT8.max + 0.5) * scale).any():
            warnings.warn(
                f"the weights of {node.origin} were quantised with a zero point, and have been "
                "rounded again without one; quantise weights symmetrically",
                TosaicWarning,
                stacklevel=1,
            )
            return node.reading(inputs)
        return replace(conv, weight_scale=scale)(*inputs)

    return rebuild(graph, visit) if arrives_quantised(graph) else graph


def _step_counts(fractions: Tensor) -> Tensor | None:
    """Each row's least common denominator, or None if some row has none that is small."""
    counts = torch.ones(len(fractions), dtype=torch.int64)
    while True:
        misses, columns = _miss(fractions * counts[:, None]).max(1, keepdim=True)
        if misses.max() < _SLACK:
            return counts
        # A row that still misses at least doubles its count, so this ends within eight rounds.
        fits = _miss(fractions.gather(1, columns) * _COUNTS) < _SLACK
        fits &= _COUNTS % counts[:, None] == 0
        if not fits.any(1).all():
            return None
        counts = _COUNTS[fits.byte().argmax(1)]


def _miss(x: Tensor) -> Tensor:
    return (x - x.round()).abs()
