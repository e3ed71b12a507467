"""Layers that keep state in variable tensors from one call to the next."""

from collections import defaultdict

import torch

from tosaic import ops
from tosaic.importers import layers, limits
from tosaic.importers.building import no_equivalent, permuted, require, shaped
from tosaic.importers.tflite import tensors
from tosaic.importers.tflite.operators.table import NONE, activated, builds, reals
from tosaic.importers.tflite.reader import Operator, Tensor
from tosaic.ir import DType, Node, Quant, high_precision
from tosaic.ops.composites import products
from tosaic.ops.composites.functions import sigmoid
from tosaic.ops.composites.values import known
from tosaic.ops.port_types import Convert

# The fixed types inside TFLite's integer LSTM: Q3.12 before a gate's function, and Q0.15 after it.
_SUMS = ops.FakeQuant(DType.INT16, Quant(2**-12))
_GATES = ops.FakeQuant(DType.INT16, Quant(2**-15))


@builds("SVDF")
def svdf(
    x: Node,
    features: Node,
    times: Node,
    bias: Node | None,
    state: Node,
    *,
    operator: Operator,
    rank: int,
    fused_activation_function: int = NONE,
) -> list[Node]:
    """Each filter runs along the recent values of one feature, and `rank` of them make a result."""
    reals(x, features, times, bias, state)
    (batch, inputs), (filters, memory), held = x.shape, times.shape, _operand(operator, 4)
    require(features.shape == (filters, inputs), "the weights do not fit each other")
    newest = tensors.rounded(products.linear(x, features, None), held)
    older = [
        ops.narrow(shaped(state, (batch, filters, memory)), 2, 1, n) for n in [memory - 1] if n
    ]
    history = ops.concat([*older, shaped(newest, (batch, filters, 1))], 2)
    kernel, units = shaped(times, (-1, rank, memory)), filters // rank
    y = shaped(layers.convolved(history, kernel, bias, [1], [(0, 0)], [1], units), (batch, units))
    # The integer kernel only saturates, whatever the option says.
    function = NONE if tensors.is_quantised(held) else fused_activation_function
    return [activated(y, function), shaped(history, state.shape)]


def _operand(operator: Operator, index: int) -> Tensor:
    tensor = operator.inputs[index]
    assert tensor is not None
    return tensor


def _stacked(x: Node, weights: list[Node], bias: torch.Tensor | None = None) -> ops.Conv:
    """The gates as one layer, in the order input, forget, output, cell."""
    weights = [weights[i] for i in (0, 1, 3, 2)]
    matrix = torch.cat([known(weight, "weight") for weight in weights])
    scales = [scale for weight in weights if (scale := ops.given_scales(weight)) is not None]
    bias = torch.zeros(len(matrix)) if bias is None else bias
    fits = len({weight.shape for weight in weights}) == 1 and bias.shape == matrix.shape[:1]
    require(fits and matrix.shape[1:] == x.shape[-1:], "the weights do not fit each other")
    given = torch.cat(scales) if len(scales) == len(weights) else None
    return ops.Conv(matrix[:, None, None], bias, weight_scale=given)


@builds("UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(
    x: Node,
    *operands: Node | None,
    operator: Operator,
    fused_activation_function: int,
    cell_clip: float = 0,
    time_major: bool = False,
    diagonal_recurrent_tensors: bool = False,
) -> list[Node]:
    """It clips the cell and fixes the types of the gates, neither of which `ops.recur` does."""
    needed = [*operands[:8], *operands[11:15], *operands[17:19]]
    extras = [*operands[8:11], *operands[15:17], *operands[19:]]
    if any(extras) or diagonal_recurrent_tensors or not all(needed):
        raise no_equivalent("an LSTM with peepholes, a projection, norms or coupled gates")
    reals(x, *needed)
    *weights, hidden, cell = filter(None, needed)
    hidden_type, cell_type = _operand(operator, 18), _operand(operator, 19)
    quantised, shared = (
        tensors.is_quantised(cell_type),
        defaultdict[str, ops.Constraint](ops.Constraint),
    )

    def pin(name: str, y: Node, given: ops.FakeQuant | Tensor) -> Node:
        """The file's type or, in a float file, the scale that `y` has in every other step."""
        if not quantised:
            return shared[name](y)
        return tensors.rounded(y, given) if isinstance(given, Tensor) else given(y)

    order = (0, 1, 2) if time_major else (1, 0, 2)
    x = permuted(x, order)
    (steps, batch, _), size = x.shape, weights[0].shape[0]
    limits.check_recurrent_steps(steps)
    shapes, outputs = (hidden.shape, cell.shape), []
    hidden, cell = shaped(hidden, (batch, size)), shaped(cell, (batch, size))
    bias = torch.cat([known(weights[8 + i], "bias") for i in (0, 1, 3, 2)])
    recur = _stacked(hidden, weights[4:8])
    with high_precision():
        entered = _stacked(x, weights[:4], bias)(x)
        entered = ops.reshape(pin("entered", entered, _SUMS), (steps * batch, -1))
        for t in range(steps):
            with high_precision(False):  # Like any layer's input.
                recalled = hidden if quantised else shared["recalled"](Convert()(hidden))
            recurred = pin("recurred", recur(recalled), _SUMS)
            sums = pin("sums", ops.add(ops.narrow(entered, 0, t * batch, batch), recurred), _SUMS)
            gates = pin("gates", sigmoid(ops.narrow(sums, 1, 0, 3 * size)), _GATES)
            admit, keep, show = ops.chunks(gates, 1, 3)
            update = activated(ops.narrow(sums, 1, 3 * size, size), fused_activation_function)
            kept = pin("cell", ops.mul(keep, cell), cell_type)
            admitted = pin("cell", ops.mul(admit, pin("update", update, _GATES)), cell_type)
            cell = ops.add(kept, admitted)
            cell = ops.Clamp(-cell_clip, cell_clip)(cell) if cell_clip > 0 else cell
            cell = pin("cell", cell, cell_type)
            shown = pin("shown", activated(cell, fused_activation_function), _GATES)
            outputs.append(hidden := pin("hidden", ops.mul(show, shown), hidden_type))
    y = ops.permute(ops.reshape(ops.concat(outputs, 0), (steps, batch, size)), order)
    return [y, *map(ops.reshape, (hidden, cell), shapes)]
