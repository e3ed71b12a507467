"""Where to spend cycles on accuracy, and where to spend accuracy on cycles.

Noise is predicted from the sensitivities, and cost is a share of the whole program's cycles, plus
a part of the share of its flash. Every choice is made at one price, in noise for each unit of cost.
"""

import math
from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from tosaic.ir import DType, Graph, Node
from tosaic.ops import Conv
from tosaic.ops.memory import lifetimes
from tosaic.quantize.costs import USUAL_BITS, Costs, Width
from tosaic.quantize.groups import Group
from tosaic.quantize.settings import Settings
from tosaic.quantize.widths import Widths
from tosaic.targets import Target

_FLASH = 0.2
_SRAM = 0.3
"""What a share of each memory costs, beside the same share of the cycles."""
_FEW_CYCLES = 16_000
_SMALL_SRAM = 4096
"""In a program far smaller than these, no share of it is worth much."""
_WIDENING_RATE = 10.0
"""By default, 1% of cost must remove this many percent of the noise."""
_PETTY_COST = 0.015
_RESCUE = 0.3
"""By default, more than a petty cost is paid only to cut the noise to this share: by 5 dB."""
_COARSENING_RATE = 4.5
"""By default, weights may add this many percent of noise to save 1% of cost."""
_GOOD_ENOUGH = 1e-6
"""By default, nothing is spent to get past 60 dB."""
_BAD_WEIGHTS = 1e-3
"""By default, a layer gets 16-bit weights only if its own hold the model under 30 dB."""
_USELESS = 1e-2
_POOR = 3e-3
"""Noise beyond this, which is 25 dB, is no excuse for more."""
_COARSEST = 3.5
"""By default, the RMS of a layer's weights is at least this many steps: about 4 bits."""


@dataclass(frozen=True)
class Weights:
    """One layer's weights, at 8 bits."""

    uses: list[Node]
    noise: float
    rms_steps: float
    free: bool
    """Whether they may be made coarser."""


@dataclass(frozen=True)
class Deal:
    widened: frozenset[Group]
    summed: list[Node]
    """The products that get 32 bits."""
    doubled: frozenset[Conv]
    """The layers whose weights get a second byte."""
    rms_steps: dict[Conv, float]
    """For the layers whose weights get less than one."""


@dataclass(frozen=True)
class _Offer:
    relief: float
    cost: float
    groups: tuple[Group, ...] = ()
    layer: Conv | None = None
    product: Node | None = None


class Market:
    def __init__(
        self,
        graph: Graph,
        groups: dict[Node, Group],
        wide: Container[Group],
        weights: dict[Conv, Weights],
        target: Target,
    ) -> None:
        self._graph, self._groups, self._wide, self._weights = graph, groups, wide, weights
        self._costs, self._is_npu = Costs(target), bool(target.family)
        width = self._width(())
        self._cycles = sum(self._costs.cycles(node, width) for node in graph.nodes) + _FEW_CYCLES
        stored = {node.op if isinstance(node.op, Conv) else node: node for node in graph.nodes}
        self._flash = sum(self._costs.flash(node, width) for node in stored.values()) + 1024

    def deal(self, noises: dict[Group, float], widths: Widths, settings: Settings) -> Deal:
        """`noises` leaves out the outputs' own rounding, which may hide noise that matters."""
        care_db = settings.care_db
        discount = 10 ** (-care_db / 10)
        offers = [self._summing(node, noises) for node in widths.summed]
        if self._is_npu or care_db > 0:  # Elsewhere, 16 bits are an extension of TOSA.
            offers += [self._widening(groups, noises) for groups in widths.optional]
            offers += [
                self._doubling(conv, layer)
                for conv, layer in self._weights.items()
                if layer.free and (care_db > 0 or layer.noise > _BAD_WEIGHTS)
            ]
        offers = sorted((o for o in offers if o.relief > 0), key=lambda o: o.cost / o.relief)
        total = sum(noises.values()) + sum(layer.noise for layer in self._weights.values())
        count = self._worth_taking(offers, total)
        left = max(total - sum(offer.relief for offer in offers[:count]), 1e-4 * total)
        if care_db > 0:
            price = _COARSENING_RATE * left * discount
            count = max(count, sum(offer.relief > price * offer.cost for offer in offers))
        taken = offers[:count]
        widened = frozenset(group for offer in taken for group in offer.groups)
        doubled = frozenset(offer.layer for offer in taken if offer.layer)
        free = {c: w for c, w in self._weights.items() if w.free and w.noise and c not in doubled}
        thrifty = self._is_npu and (settings.precision is DType.INT8 or care_db < 0)
        coarse = self._coarsened(free if thrifty else {}, self._width(widened), left, discount)
        return Deal(widened, [offer.product for offer in taken if offer.product], doubled, coarse)

    def _width(self, widened: Container[Group]) -> Width:
        def width(node: Node) -> int:
            group = self._groups.get(node)
            return 2 if group in self._wide or group in widened else 1

        return width

    def _cost(self, nodes: list[Node], width: Width, bits: float = USUAL_BITS) -> float:
        stored = {node.op if isinstance(node.op, Conv) else node: node for node in nodes}
        cycles = sum(self._costs.cycles(node, width, bits) for node in nodes)
        flash = sum(self._costs.flash(node, width, bits) for node in stored.values())
        return cycles / self._cycles + _FLASH * flash / self._flash

    def _widening(self, groups: list[Group], noises: dict[Group, float]) -> _Offer:
        members = [node for group in groups for node in group.members]
        readers = (reader for node in members for reader in self._graph.readers[node])
        touched = list(dict.fromkeys([*members, *readers]))
        before, after = (self._cost(touched, self._width(more)) for more in ((), set(groups)))
        return _Offer(sum(noises[group] for group in groups), after - before, tuple(groups))

    def _summing(self, product: Node, noises: dict[Group, float]) -> _Offer:
        cost = 2 * self._costs.sum_of_two(product) / self._cycles
        return _Offer(noises[self._groups[product]], cost, product=product)

    def _doubling(self, conv: Conv, layer: Weights) -> _Offer:
        """The layer runs twice, and the two 16-bit results are added."""
        added = sum(self._costs.sum_of_two(node) for node in layer.uses) / self._cycles
        cost = self._cost(layer.uses, self._width(())) + added
        return _Offer(layer.noise, cost, layer=conv)

    def _worth_taking(self, offers: list[_Offer], total: float) -> int:
        """How many of the best offers to take. Each one taken makes the rest matter more."""
        spans, width = lifetimes(self._graph), self._width(())
        live = np.zeros(len(self._graph.nodes))
        for node, span in spans.items():
            live[span] += node.size * width(node)
        peak = first_peak = max(live.max(initial=0), _SMALL_SRAM)
        scores, noise, cost = [_harm(total)], total, 0.0
        for offer in offers:
            grown = [(node, 1) for group in offer.groups for node in group.members if node in spans]
            grown += [(node, 4) for node in self._weights[offer.layer].uses] if offer.layer else []
            grown += [(offer.product, 2)] if offer.product else []
            for node, extra in grown:
                live[spans[node]] += node.size * extra
                peak = max(peak, live[spans[node]].max())
            noise, cost = max(noise - offer.relief, 1e-4 * total), cost + offer.cost
            spent = math.log1p(cost) + _SRAM * math.log(peak / first_peak)
            allowed = cost <= _PETTY_COST or noise <= _RESCUE * total
            scores.append(_harm(noise) + _WIDENING_RATE * spent if allowed else math.inf)
        return scores.index(min(scores))

    def _coarsened(
        self, layers: dict[Conv, Weights], width: Width, noise: float, discount: float
    ) -> dict[Conv, float]:
        """A bit less for each weight saves a fixed cost, and makes four times the noise."""
        savings = {
            conv: self._cost(layer.uses, width) - self._cost(layer.uses, width, USUAL_BITS - 1)
            for conv, layer in layers.items()
        }
        coarsest = max(_COARSEST / math.sqrt(max(discount, 1)), 0.75)
        added = 0.0
        steps: dict[Conv, float] = {}
        for _ in range(4):  # Their noise adds to the total, and so lowers the price of more.
            price = _COARSENING_RATE * min(noise + added, _POOR) * discount / math.log(4)
            added = 0.0
            for conv, layer in layers.items():
                ratio = math.sqrt(layer.noise / (price * savings[conv] + 1e-300))
                steps[conv] = min(max(layer.rms_steps * ratio, coarsest), layer.rms_steps)
                added += layer.noise * ((layer.rms_steps / steps[conv]) ** 2 - 1) / max(discount, 1)
        return {conv: n for conv, n in steps.items() if n < layers[conv].rms_steps}


def _harm(noise: float) -> float:
    """Every decibel counts alike, but for more as a model comes near to being useless."""
    return math.log(max(noise, _GOOD_ENOUGH)) + min(noise, 1.0) / _USELESS
