"""Recurrent layers and their cells."""

from collections.abc import Sequence
from functools import partial

from tosaic import ops
from tosaic.importers.torch import limits
from tosaic.importers.torch.table import builds
from tosaic.importers.torch.training import warn_if_training
from tosaic.importers.torch.values import known
from tosaic.ir import Node
from tosaic.ops.recurrent import Kind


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
    states = [hx] if isinstance(hx, Node) else hx
    directions, cells = 1 + bidirectional, num_layers * (1 + bidirectional)
    x = ops.move_axis(x, int(batch_first), 0)
    limits.check_steps(x.shape[0] * cells)
    weights, each = [known(weight, "weight") for weight in params], len(params) // cells
    finals = []
    for layer in range(num_layers):
        outputs = []
        for i in range(layer * directions, (layer + 1) * directions):
            entering, recurring, *rest = weights[i * each : (i + 1) * each]
            cell = ops.Cell(kind, entering, recurring, *([] if has_biases else [None, None]), *rest)
            first = [ops.reshape(ops.narrow(s, 0, i, 1), s.shape[1:]) for s in states]
            y, last = ops.recur(cell, x, first, reverse=i % directions == 1)
            outputs.append(y)
            finals.append(last)
        x = ops.concat(outputs, -1)
    stacked = [ops.concat(parts, 0) for parts in zip(*finals, strict=True)]
    return [ops.move_axis(x, 0, int(batch_first)), *stacked]


def step(
    kind: Kind,
    x: Node,
    hx: Node | Sequence[Node],
    w_ih: Node,
    w_hh: Node,
    b_ih: Node | None,
    b_hh: Node | None,
) -> Sequence[Node]:
    biases = [known(bias, "bias") if bias else None for bias in (b_ih, b_hh)]
    cell = ops.Cell(kind, known(w_ih, "weight"), known(w_hh, "weight"), *biases)
    return ops.recur(cell, ops.with_rank(x, 3), [hx] if isinstance(hx, Node) else hx)[1]


_KINDS: tuple[Kind, ...] = ("LSTM", "GRU", "RNN_TANH", "RNN_RELU")
for _kind in _KINDS:
    builds(f"{_kind.lower()}.input")(partial(layers, _kind))
    builds(f"{_kind.lower()}_cell")(partial(step, _kind))
