"""Recurrent layers. The forms that PyTorch has are `ops.recur`, and the rest are written out."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import torch

from tosaic import ops
from tosaic.importers import limits
from tosaic.importers.building import folded, permuted, require, shaped
from tosaic.importers.onnx.calls import Call
from tosaic.importers.onnx.operators.table import builds
from tosaic.ir import Node, constant, high_precision
from tosaic.ops.composites.functions import sigmoid, tanh
from tosaic.ops.composites.products import linear
from tosaic.ops.recurrent import Kind

_Function = Callable[[Node], Node]
_FUNCTIONS: dict[str, _Function] = {"Sigmoid": sigmoid, "Tanh": tanh, "Relu": ops.Clamp(low=0.0)}
_USUAL = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_GATES = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
"""Where ONNX has each of PyTorch's gates."""


@dataclass(frozen=True)
class _Direction:
    layer: str
    input_weight: Node
    hidden_weight: Node
    input_bias: Node
    hidden_bias: Node
    peepholes: Node | None
    functions: Sequence[str]
    clip: float | None
    resets_first: bool
    """Whether a GRU's reset gate applies before the hidden weight."""
    reverse: bool

    def as_cell(self) -> ops.Cell | None:
        stored = (self.input_weight, self.hidden_weight, self.input_bias, self.hidden_bias)
        gates = [x.value.chunk(len(_GATES[self.layer])) for x in stored if x.value is not None]
        kinds: dict[tuple[str, ...], Kind] = {
            ("LSTM", *_USUAL["LSTM"]): "LSTM",
            ("GRU", *_USUAL["GRU"]): "GRU",
            ("RNN", "Tanh"): "RNN_TANH",
            ("RNN", "Relu"): "RNN_RELU",
        }
        kind = kinds.get((self.layer, *self.functions))
        if not kind or len(gates) < len(stored) or self.peepholes or self.clip or self.resets_first:
            return None
        a, b, c, d = (torch.cat([parts[i] for i in _GATES[self.layer]]) for parts in gates)
        return ops.Cell(kind, a, b, c, d, reverse=self.reverse)

    def run(self, x: Node, state: Sequence[Node]) -> tuple[Node, Sequence[Node]]:
        if cell := self.as_cell():
            return ops.recur(cell, x, state)
        steps: dict[str, Callable[..., Sequence[Node]]] = {"LSTM": self._lstm, "GRU": self._gru}
        step = steps.get(self.layer, self._plain)
        same, outputs = defaultdict[int, ops.Constraint](ops.Constraint), {}
        with high_precision():
            entered = linear(x, self.input_weight, self.input_bias)
            for t in range(x.shape[0])[:: -1 if self.reverse else 1]:
                state = step(shaped(ops.narrow(entered, 0, t, 1), entered.shape[1:]), *state)
                state = [same[i](y) for i, y in enumerate(state)]
                outputs[t] = shaped(state[0], (1, *state[0].shape))
        return ops.concat([outputs[t] for t in range(x.shape[0])], 0), state

    def _squash(self, which: int, *terms: Node) -> Node:
        total = reduce(ops.add, terms)
        total = ops.Clamp(-self.clip, self.clip)(total) if self.clip else total
        return _FUNCTIONS[self.functions[which]](total)

    def _plain(self, entered: Node, hidden: Node) -> list[Node]:
        return [self._squash(0, entered, linear(hidden, self.hidden_weight, self.hidden_bias))]

    def _gru(self, entered: Node, hidden: Node) -> list[Node]:
        given, weights = ops.chunks(entered, -1, 3), _parts(self.hidden_weight, 3)
        recur = [
            partial(linear, weight=weight, bias=bias)
            for weight, bias in zip(weights, _parts(self.hidden_bias, 3), strict=True)
        ]
        keep, reset = (self._squash(0, given[i], recur[i](hidden)) for i in (0, 1))
        if self.resets_first:
            update = self._squash(1, given[2], recur[2](ops.mul(reset, hidden)))
        else:
            update = self._squash(1, given[2], ops.mul(reset, recur[2](hidden)))
        return [ops.add(update, ops.mul(keep, ops.sub(hidden, update)))]

    def _lstm(self, entered: Node, hidden: Node, cell: Node) -> list[Node]:
        recurred = linear(hidden, self.hidden_weight, self.hidden_bias)
        sums = ops.chunks(ops.add(entered, recurred), -1, 4)

        def gate(i: int, memory: Node) -> Node:
            seen = [ops.mul(memory, _parts(self.peepholes, 3)[i])] if self.peepholes else []
            return self._squash(0, sums[i], *seen)

        admitted = ops.mul(gate(0, cell), self._squash(1, sums[3]))
        cell = ops.add(ops.mul(gate(2, cell), cell), admitted)
        return [ops.mul(gate(1, cell), _FUNCTIONS[self.functions[2]](cell)), cell]


def _parts(x: Node, count: int) -> list[Node]:
    return [y if x.value is None else folded(y) for y in ops.chunks(x, 0, count)]


@builds("LSTM GRU RNN")
def recurrent(
    x: Node,
    input_weight: Node,
    hidden_weight: Node,
    bias: Node | None = None,
    hidden: Node | None = None,
    cell: Node | None = None,
    peepholes: Node | None = None,
    *,
    call: Call,
    direction: str,
    hidden_size: int = 0,
    sequence_lens: Sequence[int] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
    output_sequence: int = 0,
) -> list[Node] | None:
    layer = call.node.op_type
    reverses = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    x, count, usual = ops.move_axis(x, layout, 0), len(reverses), _USUAL[layer]
    (steps, batch, inputs), size = x.shape, hidden_weight.shape[-1]
    rows = size * len(_GATES[layer])
    functions = [name.capitalize() for name in activations] or usual * count
    if any(n != steps for n in sequence_lens) or not _FUNCTIONS.keys() >= set(functions):
        return None
    limits.check_recurrent_steps(steps * count)

    def each(t: Node | None, *shape: int) -> list[Node]:
        t = t or constant(torch.zeros(count, *shape))
        require(t.shape == (count, *shape), "its operands do not fit each other")
        return [shaped(part, shape) for part in _parts(t, count)]

    firsts = [hidden, cell][: 1 + (layer == "LSTM")]
    states = [
        each(t and permuted(t, (1, 0, 2) if layout else (0, 1, 2)), batch, size) for t in firsts
    ]
    outputs, lasts = [], []
    for i, reverse in enumerate(reverses):
        input_bias, hidden_bias = _parts(each(bias, 2 * rows)[i], 2)
        y, last = _Direction(
            layer,
            each(input_weight, rows, inputs)[i],
            each(hidden_weight, rows, size)[i],
            input_bias,
            hidden_bias,
            peepholes and each(peepholes, 3 * size)[i],
            functions[i * len(usual) :][: len(usual)],
            clip,
            layer == "GRU" and not linear_before_reset,
            reverse,
        ).run(x, [state[i] for state in states])
        outputs.append(y)
        lasts.append([ops.reshape(t, (1, batch, size)) for t in last])
    # Exporters join the directions along the features next, which undoes this permutation.
    y = ops.reshape(ops.concat(outputs, -1), (steps, batch, count, size))
    finals = [
        ops.move_axis(ops.concat(parts, 0), 1, 1 - layout) for parts in zip(*lasts, strict=True)
    ]
    return [ops.permute(y, (1, 0, 2, 3) if layout else (0, 2, 1, 3)), *finals]
