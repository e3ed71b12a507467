"""From statistics to a recipe."""

from collections.abc import Set
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from tosaic.ir import DType, Graph, Node, Quant, TensorType
from tosaic.ops import Conv, Mul
from tosaic.quantize import bargain
from tosaic.quantize.application import can_shift
from tosaic.quantize.channels import find_channels
from tosaic.quantize.equalization import equalise
from tosaic.quantize.groups import Group, distinct, moves, real_operands
from tosaic.quantize.ranges import Ranges, covering
from tosaic.quantize.recipe import Recipe, Weights, fingerprint, names
from tosaic.quantize.sensitivity import along_inputs, input_means, layers, probe
from tosaic.quantize.settings import Settings, overridden
from tosaic.quantize.statistics import Statistics
from tosaic.quantize.weights import Rows, largest, noise_left, nudges, rounded
from tosaic.quantize.widths import find_widths
from tosaic.targets import Target


@dataclass(frozen=True, eq=False)
class Plan:
    recipe: Recipe
    types: dict[Node, TensorType]
    gains: dict[Node, Tensor]
    weights: dict[Node, Weights]
    rounding_noise: dict[Node, float]
    weight_noise: dict[Node, float]
    """Both as predicted shares of the outputs' signal."""
    widened: frozenset[Node]
    """The nodes that have more bits than they were asked to, or need."""
    port_noise: float
    wide_ports: int

    @property
    def total_noise(self) -> float:
        return sum(self.rounding_noise.values()) + sum(self.weight_noise.values())

    def noise(self, node: Node) -> float:
        return self.rounding_noise.get(node, 0.0) + self.weight_noise.get(node, 0.0)


class Planner:
    """Holds what is learnt of a model once, so that a search can ask for many plans."""

    def __init__(
        self, statistics: Statistics, target: Target, thorough: bool = False, cautious: bool = False
    ) -> None:
        self.statistics, self._target = statistics, target
        self.sensitivity = probe(statistics, thorough)
        self._graph, self._groups = statistics.graph, statistics.groups
        self._channels, self._layers = find_channels(self._graph), layers(self._graph)
        self._ranges, self._names = Ranges(statistics, self._channels, cautious), names(self._graph)
        self._outputs = self._graph.outputs[: len(self._graph.outputs) - statistics.state_count]

    def plan(self, settings: Settings) -> Plan:
        asked = overridden(self._graph, settings.overrides)
        widths = find_widths(self.statistics, asked, settings)
        gains = self._gains(widths.wide)
        types = self._types(widths.wide, widths.narrow_ports, gains)
        rows = {conv: self._rows(conv, gains) for conv in self._layers}
        noise = self._rounding_noise(types, gains)
        weights = {
            conv: self._offered(conv, rows[conv], gains, asked.get(uses[0]))
            for conv, uses in self._layers.items()
        }
        market = bargain.Market(self._graph, self._groups, widths.wide, weights, self._target)
        noises = {
            group: sum(noise[node] for node in group.sources)
            * (settings.widen_ports or not self._only_leaves(group))
            for group in distinct(self._groups)
        }
        deal = market.deal(noises, widths, settings)
        types |= self._types(deal.widened, widths.narrow_ports, gains, only=deal.widened)
        types |= {node: _summable(node, self._graph, types) for node in deal.summed}

        plans, weight_noise = {}, {}
        for conv, (node, *_) in self._layers.items():
            bits = 4 if asked.get(node) is DType.INT4 else 16 if conv in deal.doubled else 8
            plan = self._weights(conv, bits, deal.rms_steps.get(conv), rows[conv], gains)
            steps = rows[conv].steps(bits, plan.rms_steps) / (256 if bits == 16 else 1)
            weight_noise[node] = self._weight_noise(conv, steps, gains)
            plans[node] = plan
        recipe = Recipe(
            self._target.name,
            settings.layout,
            str(settings.precision),
            tuple(x.shape for x in self._graph.inputs),
            self._listed(types),
            self._output_types(types, widths.narrow_ports, settings.precision),
            {self._names[node]: plan for node, plan in plans.items()},
        )
        widened = {node for group in deal.widened for node in group.sources}
        widened.update(deal.summed)
        widened.update(self._layers[conv][0] for conv in deal.doubled)
        noise = self._rounding_noise(types, gains)
        ports = [group for group in distinct(self._groups) if group.is_port]
        port_noise = sum(noise[node] for group in ports for node in group.sources)
        wide_ports = sum(group in deal.widened for group in ports)
        return Plan(
            recipe,
            types,
            gains,
            plans,
            noise,
            weight_noise,
            frozenset(widened),
            port_noise,
            wide_ports,
        )

    def _gains(self, wide: Set[Group]) -> dict[Node, Tensor]:
        def width(group: Group) -> DType:
            return DType.INT16 if group in wide else DType.INT8

        return equalise(self.statistics, self.sensitivity, self._channels, width)

    def _only_leaves(self, group: Group) -> bool:
        """Whether a group's values go nowhere but to the model's caller."""
        return all(node in self._outputs and not self._graph.readers[node] for node in group.exits)

    def _types(
        self,
        wide: Set[Group],
        narrow_ports: Set[Group],
        gains: dict[Node, Tensor],
        only: Set[Group] | None = None,
    ) -> dict[Node, TensorType]:
        types = {}
        ports = self._graph.inputs[: len(self._graph.inputs) - self.statistics.state_count]
        for group in distinct(self._groups) if only is None else only:
            dtype = DType.INT16 if group in wide else DType.INT8
            if group.quant:
                chosen = TensorType((), dtype, group.quant)
            else:
                shifts = not group.dtype and all(map(can_shift, group.members))
                off_zero = shifts and self._only_leaves(group)
                chosen = self._ranges.choose(group.exits, dtype, gains, off_zero)
            types.update(dict.fromkeys(group.members, chosen))
            if group in wide and group in narrow_ports:
                for node in (x for x in ports if self._groups.get(x) is group):
                    types[node] = self._ranges.choose([node], DType.INT8, {})
        return types

    def _output_types(
        self, types: dict[Node, TensorType], narrow_ports: Set[Group], precision: DType
    ) -> dict[str, TensorType]:
        ports = {}
        outputs, inputs = self._graph.outputs, self._graph.inputs
        for i, node in enumerate(outputs):
            if node.dtype is not DType.FLOAT32:
                continue
            if i >= len(self._outputs):  # State must come out as it went in.
                port = types[inputs[i - len(outputs)]]
            elif node.value is not None:
                port = covering((node.value.min().item(), node.value.max().item()), precision)
            elif self._groups[node] in narrow_ports and types[node].dtype is DType.INT16:
                port = self._ranges.choose([node], DType.INT8, {})
            else:
                continue
            if port != types.get(node):
                ports[str(i)] = port
        return ports

    def _listed(self, types: dict[Node, TensorType]) -> dict[str, TensorType]:
        def inherits(node: Node) -> bool:
            return moves(node) and [types[x] for x in real_operands(node)[:1]] == [types[node]]

        return {
            self._names[n]: types[n] for n in self._graph.nodes if n in types and not inherits(n)
        }

    def _rounding_noise(
        self, types: dict[Node, TensorType], gains: dict[Node, Tensor]
    ) -> dict[Node, float]:
        noise = {}
        for node, effects in self.sensitivity.effects.items():
            effect = (effects / gains[node].square() if node in gains else effects).sum().item()
            exact = node not in gains and self._ranges.is_exact(self._groups[node], types[node])
            noise[node] = 0.0 if exact else effect * types[node].scale ** 2 / 12
        return noise

    def _rows(self, conv: Conv, gains: dict[Node, Tensor]) -> Rows:
        before = gains.get(self._layers[conv][0].inputs[0])
        return Rows(conv.weight if before is None else conv.weight / along_inputs(conv, before))

    def _weight_noise(self, conv: Conv, steps: Tensor, gains: dict[Node, Tensor]) -> float:
        effect = self.sensitivity.weights.get(conv)
        if effect is None:
            return 0.0
        rows, before = effect.rows, gains.get(self._layers[conv][0].inputs[0])
        boosts = torch.ones(()) if before is None else before.square()
        rows = rows * (boosts if conv.depthwise else (effect.columns * boosts).sum())
        left = noise_left(conv.weight.shape[1:3], effect.correlation)
        return (steps.square() @ rows).item() / 12 * left

    def _offered(
        self, conv: Conv, rows: Rows, gains: dict[Node, Tensor], asked: DType | None
    ) -> bargain.Weights:
        steps = rows.steps(4 if asked is DType.INT4 else 8, None)
        noise = 0.0 if rows.exact is not None else self._weight_noise(conv, steps, gains)
        rms_steps = (steps / rows.rms).nan_to_num(0).square().mean().rsqrt().item()
        return bargain.Weights(self._layers[conv], noise, rms_steps, asked is None)

    def _weights(
        self, conv: Conv, bits: int, rms_steps: float | None, rows: Rows, gains: dict[Node, Tensor]
    ) -> Weights:
        uses, effect = self._layers[conv], self.sensitivity.weights.get(conv)
        plan = Weights(fingerprint(conv), bits, rms_steps and float(f"{rms_steps:.2g}"))
        if uses[0] in gains:
            plan = replace(plan, gains=tuple(round(g, 3) for g in gains[uses[0]].tolist()))
        if effect is None or (rows.exact is not None and bits > 4):
            return plan
        means = input_means(self.statistics, uses).tolist()
        carry = tuple(round(share, 2) for share in effect.correlation)
        plan = replace(plan, carry=carry, input_means=tuple(float(f"{x:.3g}") for x in means))
        if effect.compensation is None or bits == 16:
            return plan
        steps = rows.steps(bits, plan.rms_steps).clamp(min=1e-30)[:, None, None, None]
        before = gains.get(uses[0].inputs[0])
        rounder = partial(effect.compensation.round, top=largest(bits), gains=before)
        plain, better = (
            rounded(rows.weight / steps, bits, carry, r) for r in (torch.round, rounder)
        )
        return replace(plan, nudges=nudges(plain, better))


def _summable(product: Node, graph: Graph, types: dict[Node, TensorType]) -> TensorType:
    """The finest 32-bit type in which no sum of a product's elements can overflow."""
    x, y = (types[operand] for operand in product.inputs)
    count = max(product.size // total.size for total in graph.readers[product])
    shift = max(x.dtype.bits + y.dtype.bits + (count - 1).bit_length() - 31, 0)
    gain = product.op.gain if isinstance(product.op, Mul) else 1
    return TensorType((), DType.INT32, Quant(x.scale * y.scale * gain * 2**shift))
