"""Where to spend cycles on accuracy, and where to spend accuracy on cycles.

Noise is predicted from the sensitivities, and cost is a share of the whole program's cycles, plus
a part of the share of its flash. Every choice is made at one price, in noise for each unit of cost.
"""

import math
from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from tosaic.ir import DType, Node
from tosaic.ops import Conv
from tosaic.ops.memory import lifetimes
from tosaic.quantize.costs import USUAL_BITS, Costs, Width
from tosaic.quantize.groups import Group
from tosaic.quantize.layers import Layer
from tosaic.quantize.settings import Settings
from tosaic.quantize.statistics import Statistics
from tosaic.quantize.widths import Widths
from tosaic.targets import Target

_FLASH = 0.2
_SRAM = 0.3
"""What a share of each memory costs, beside the same share of the cycles."""
_FEW_CYCLES = 16_000
_SMALL_SRAM = 8192
"""In a program far smaller than these, no share of it is worth much."""

_WIDENING_RATE = 10.0
"""By default, 1% of cost must remove this many percent of the noise."""
_PETTY_COST = 0.015
_RESCUE = 0.3
"""By default, more than a petty cost is paid only to cut the noise to this share: by 5 dB."""
_BAD_WEIGHTS = 1e-3
"""By default, a layer gets 16-bit weights only if its own hold the model under 30 dB."""
_GOOD_ENOUGH = 1e-6
_USELESS = 1e-2
"""By default, decibels past 60 are worth nothing, and those under 20 are worth most."""

_COARSENING_RATE = 4.5
"""By default, weights may add this many percent of noise to save 1% of cost."""
_POOR = 3e-3
"""Noise beyond this, which is 25 dB, is no excuse for more."""
_COARSEST = 3.5
"""By default, the RMS of a layer's weights is at least this many steps: about 4 bits."""


@dataclass(frozen=True)
class Deal:
    widened: frozenset[Group]
    summed: list[Node]
    """The products that get 32 bits."""
    doubled: frozenset[Layer]
    """The layers whose weights get a second byte."""
    rms_steps: dict[Layer, float]
    """For the layers whose weights get less than one."""


@dataclass(frozen=True)
class _Offer:
    relief: float
    cost: float
    growth: list[tuple[Node, int]]
    """The tensors that grow, with the bytes that each of their elements gains."""
    groups: tuple[Group, ...] = ()
    layer: Layer | None = None
    product: Node | None = None


class Market:
    def __init__(
        self, statistics: Statistics, widths: Widths, layers: list[Layer], target: Target
    ) -> None:
        self._graph, self._groups = statistics.graph, statistics.groups
        self._widths, self._layers = widths, layers
        self._costs, self._is_npu = Costs(target), bool(target.family)
        cycles, flash = self._totals(self._graph.nodes, self._width())
        self._cycles, self._flash = cycles + _FEW_CYCLES, flash + 1024

    def deal(self, noises: dict[Group, float], settings: Settings) -> Deal:
        care_db = settings.care_db
        total = sum(noises.values()) + sum(layer.full_noise for layer in self._layers)
        offers = self._offers(noises, care_db)
        # With the ports on offer too, widening everything would always look like a rescue.
        count = 0 if settings.widen_ports else self._worth_taking(offers, total)
        discount = 10 ** (-care_db / 10)
        left = max(total - sum(offer.relief for offer in offers[:count]), 1e-4 * total)
        if care_db > 0:
            price = _COARSENING_RATE * left * discount
            count = max(count, sum(offer.relief > price * offer.cost for offer in offers))
        taken = offers[:count]
        widened = frozenset(group for offer in taken for group in offer.groups)
        doubled = frozenset(offer.layer for offer in taken if offer.layer)
        # Only Vela stores small numbers in fewer bits.
        thrifty = self._is_npu and (settings.precision is DType.INT8 or care_db < 0)
        free = [x for x in self._layers if thrifty and x.is_free and x not in doubled]
        coarse = self._coarsened(free, self._width(widened), left, discount)
        return Deal(widened, [offer.product for offer in taken if offer.product], doubled, coarse)

    def _width(self, widened: Container[Group] = ()) -> Width:
        def width(node: Node) -> int:
            group = self._groups.get(node)
            return 2 if group in self._widths.wide or group in widened else 1

        return width

    def _totals(self, nodes: list[Node], width: Width, bits: float = USUAL_BITS) -> list[float]:
        """Cycles, and bytes of flash. Shared weights are stored once."""
        stored = {node.op if isinstance(node.op, Conv) else node: node for node in nodes}
        return [
            sum(self._costs.cycles(node, width, bits) for node in nodes),
            sum(self._costs.flash(node, width, bits) for node in stored.values()),
        ]

    def _cost(self, nodes: list[Node], width: Width, bits: float = USUAL_BITS) -> float:
        cycles, flash = self._totals(nodes, width, bits)
        return cycles / self._cycles + _FLASH * flash / self._flash

    def _offers(self, noises: dict[Group, float], care_db: float) -> list[_Offer]:
        """The best first."""
        offers = [self._summing(node, noises) for node in self._widths.summed]
        if self._is_npu or care_db > 0:  # Elsewhere, 16 bits are an extension of TOSA.
            offers += [self._widening(groups, noises) for groups in self._widths.optional]
            offers += [
                self._doubling(layer)
                for layer in self._layers
                if layer.is_free and (care_db > 0 or layer.full_noise > _BAD_WEIGHTS)
            ]
        return sorted((o for o in offers if o.relief > 0), key=lambda o: o.cost / o.relief)

    def _widening(self, groups: list[Group], noises: dict[Group, float]) -> _Offer:
        members = [node for group in groups for node in group.members]
        users = (user for node in members for user in self._graph.users[node])
        touched = list(dict.fromkeys([*members, *users]))
        before, after = (self._cost(touched, self._width(more)) for more in ((), set(groups)))
        relief = sum(noises.get(group, 0) for group in groups)
        return _Offer(relief, after - before, [(node, 1) for node in members], tuple(groups))

    def _summing(self, product: Node, noises: dict[Group, float]) -> _Offer:
        cost = 2 * self._costs.sum_of_two(product) / self._cycles
        return _Offer(noises[self._groups[product]], cost, [(product, 2)], product=product)

    def _doubling(self, layer: Layer) -> _Offer:
        """The layer runs twice, and the two 16-bit results are added."""
        added = sum(self._costs.sum_of_two(node) for node in layer.uses) / self._cycles
        cost = self._cost(layer.uses, self._width()) + added
        return _Offer(layer.full_noise, cost, [(node, 4) for node in layer.uses], layer=layer)

    def _worth_taking(self, offers: list[_Offer], total: float) -> int:
        """How many of the best offers to take. Each one taken makes the rest matter more."""
        spans, width = lifetimes(self._graph), self._width()
        live = np.full(len(self._graph.nodes), _SMALL_SRAM)
        for node, span in spans.items():
            live[span] += node.size * width(node)
        peak = first_peak = live.max(initial=1)
        scores, noise, cost = [0.0], total, 0.0
        for offer in offers:
            for node, extra in (pair for pair in offer.growth if pair[0] in spans):
                live[spans[node]] += node.size * extra
                peak = max(peak, live[spans[node]].max())
            noise, cost = max(noise - offer.relief, 1e-4 * total), cost + offer.cost
            spent = math.log1p(cost) + _SRAM * math.log(peak / first_peak)
            allowed = cost <= _PETTY_COST or noise <= _RESCUE * total
            gained = _harm(total) - _harm(noise)
            scores.append(gained - _WIDENING_RATE * spent if allowed else -math.inf)
        return scores.index(max(scores))

    def _coarsened(
        self, layers: list[Layer], width: Width, noise: float, discount: float
    ) -> dict[Layer, float]:
        """A bit less for each weight saves a fixed cost, and makes four times the noise."""
        savings = {
            layer: self._cost(layer.uses, width) - self._cost(layer.uses, width, USUAL_BITS - 1)
            for layer in layers
        }
        coarsest, added = max(_COARSEST / math.sqrt(max(discount, 1)), 0.75), 0.0
        steps: dict[Layer, float] = {}
        for _ in range(4):  # Their noise adds to the total, which makes more of it matter less.
            price = _COARSENING_RATE * min(noise + added, _POOR) * discount / math.log(4)
            added = 0.0
            for layer, saving in savings.items():
                full, ratio = layer.full_rms_steps, layer.full_noise / (price * saving + 1e-300)
                steps[layer] = min(max(full * math.sqrt(ratio), coarsest), full)
                added += layer.full_noise * ((full / steps[layer]) ** 2 - 1) / max(discount, 1)
        return {x: float(f"{n:.2g}") for x, n in steps.items() if n < x.full_rms_steps}


def _harm(noise: float) -> float:
    return math.log(max(noise, _GOOD_ENOUGH)) + min(max(noise, _USELESS), 1.0) / _USELESS
