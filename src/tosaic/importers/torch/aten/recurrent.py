"""Recurrent layers and their cells."""

from collections.abc import Sequence
from functools import partial

from tosaic import ops
from tosaic.importers.torch.table import builds
from tosaic.importers.torch.training import warn_if_training
from tosaic.ir import Node
from tosaic.ops.composites.values import known
from tosaic.ops.recurrent import Kind, recurrent_layers


def layers(
    kind: Kind,
    x: Node,
    hx: Node | Sequence[Node],
    params: Sequence[Node],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Node]:
    warn_if_training(train and dropout)
    weights, directions = [known(weight, "weight") for weight in params], 1 + bidirectional
    each = len(params) // (num_layers * directions)

    def cell(layer: int, direction: int) -> ops.Cell:
        start = (layer * directions + direction) * each
        entering, recurring, *rest = weights[start : start + each]
        biases = rest[:2] if has_biases else [None, None]
        projection = rest[-1] if len(rest) % 2 else None
        return ops.Cell(kind, entering, recurring, biases[0], biases[1], projection, direction == 1)

    cells = [[cell(layer, d) for d in range(directions)] for layer in range(num_layers)]
    x = ops.move_axis(x, int(batch_first), 0)
    y, last = recurrent_layers(cells, x, [hx] if isinstance(hx, Node) else hx)
    return [ops.move_axis(y, 0, int(batch_first)), *last]


def step(
    kind: Kind,
    x: Node,
    hx: Node | Sequence[Node],
    w_ih: Node,
    w_hh: Node,
    b_ih: Node | None,
    b_hh: Node | None,
) -> Sequence[Node]:
    entering, recurring = (known(bias, "bias") if bias else None for bias in (b_ih, b_hh))
    cell = ops.Cell(kind, known(w_ih, "weight"), known(w_hh, "weight"), entering, recurring)
    return ops.recur(cell, ops.with_rank(x, 3), [hx] if isinstance(hx, Node) else hx)[1]


_KINDS: tuple[Kind, ...] = ("LSTM", "GRU", "RNN_TANH", "RNN_RELU")
for _kind in _KINDS:
    builds(f"{_kind.lower()}.input")(partial(layers, _kind))
    builds(f"{_kind.lower()}_cell")(partial(step, _kind))
