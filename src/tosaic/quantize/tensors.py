"""The type of every tensor and port, once widths and gains are known."""

from collections.abc import Iterable, Set

from torch import Tensor

from tosaic.ir import DType, Node, Quant, TensorType
from tosaic.ops import Mul
from tosaic.quantize.application import can_shift
from tosaic.quantize.groups import Group, distinct
from tosaic.quantize.ranges import Ranges, covering
from tosaic.quantize.statistics import Statistics
from tosaic.quantize.widths import Widths


class Tensors:
    def __init__(
        self, statistics: Statistics, ranges: Ranges, widths: Widths, gains: dict[Node, Tensor]
    ) -> None:
        self._graph, self._groups = statistics.graph, statistics.groups
        self._ranges, self._narrow_ports, self._gains = ranges, widths.narrow_ports, gains
        self._output_count = len(self._graph.outputs) - statistics.state_count
        self._inputs = set(self._graph.inputs[: len(self._graph.inputs) - statistics.state_count])
        self._outputs = set(self._graph.outputs[: self._output_count])
        self.types: dict[Node, TensorType] = {}
        for group in distinct(self._groups):
            self._choose(group, DType.INT16 if group in widths.wide else DType.INT8)

    def widen(self, groups: Set[Group], products: Iterable[Node]) -> None:
        for group in groups:
            self._choose(group, DType.INT16)
        self.types.update({node: self._summable(node) for node in products})

    def only_leaves(self, group: Group) -> bool:
        """Whether a group's values go nowhere but to the model's caller."""
        return all(node in self._outputs and not self._graph.users[node] for node in group.exits)

    def noise(self, node: Node, effects: Tensor) -> float:
        type, gains = self.types[node], self._gains.get(node)
        if gains is None and self._ranges.is_exact(self._groups[node], type):
            return 0.0
        effect = effects if gains is None else effects / gains.square()
        return effect.sum().item() * type.scale**2 / 12

    def converted_outputs(self, precision: DType) -> dict[int, TensorType]:
        """The outputs whose type is not their tensor's."""
        ports, inputs, outputs = {}, self._graph.inputs, self._graph.outputs
        for i, node in enumerate(outputs):
            if node.dtype is not DType.FLOAT32:
                continue
            if i >= self._output_count:  # State must come out as it went in.
                ports[i] = self.types[inputs[i - len(outputs)]]
            elif node.value is not None:
                ports[i] = covering((node.value.min().item(), node.value.max().item()), precision)
            elif self._groups[node] in self._narrow_ports and self.types[node].dtype.bits > 8:
                ports[i] = self._ranges.choose([node], DType.INT8, {})
        return {i: port for i, port in ports.items() if port != self.types.get(outputs[i])}

    def _choose(self, group: Group, dtype: DType) -> None:
        if group.quant:
            chosen = TensorType((), dtype, group.quant)
        else:
            shifts = not group.dtype and self.only_leaves(group)
            off_zero = shifts and all(map(can_shift, group.members))
            chosen = self._ranges.choose(group.exits, dtype, self._gains, off_zero)
        self.types.update(dict.fromkeys(group.members, chosen))
        if dtype is DType.INT16 and group in self._narrow_ports:
            for node in self._inputs.intersection(group.members):
                self.types[node] = self._ranges.choose([node], DType.INT8, {})

    def _summable(self, product: Node) -> TensorType:
        """The finest 32-bit type in which no sum of a product's elements can overflow."""
        assert isinstance(product.op, Mul)
        x, y = (self.types[operand] for operand in product.inputs)
        count = max(product.size // total.size for total in self._graph.users[product])
        shift = max(x.dtype.bits + y.dtype.bits + (count - 1).bit_length() - 31, 0)
        return TensorType((), DType.INT32, Quant(x.scale * y.scale * product.op.gain * 2**shift))
