"""Gains for channels, which let narrow channels use as many of a tensor's steps as wide ones.

The noise of a tensor is its range squared, times its channels' effects. A gain g widens a channel,
and divides its effect by g². It does the reverse to the weights that read the channel. All gains
are chosen together, to make the sum of those noises least.
"""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tosaic.ir import Node
from tosaic.ops import Clamp
from tosaic.quantize.channels import FIXED, Channels, clamp_limit
from tosaic.quantize.groups import Group, distinct
from tosaic.quantize.sensitivity import Sensitivity, convolutions
from tosaic.quantize.statistics import Observer, Statistics

_NORM = 8
"""A norm of this order stands for the widest channel. Lower orders equalise less fully."""
_ROUNDS = 12
_MAX_GAIN = 32.0
_DOUBT = 0.2
"""Few probes may miss a channel, so each gets this much of the average importance as well."""
_SILENT_REACH = 1.5
"""A channel that ReLU silenced may yet wake, and reach this many times its RMS before the ReLU."""
_WEIGHT_STEPS = 128
_CLAMP_ROOM = 1.5


@dataclass(frozen=True)
class _Term:
    """‖reach × g^sign‖² × Σ effect / g^(2 sign), where each pair is (classes, values)."""

    sign: int
    reaches: list[tuple[Tensor, Tensor]]
    effects: list[tuple[Tensor, Tensor]]


def equalise(
    statistics: Statistics,
    sensitivity: Sensitivity,
    channels: Channels,
    wide: Container[Group],
) -> dict[Node, Tensor]:
    """The gains of each tensor that has any."""
    terms = [*_tensor_terms(statistics, sensitivity, channels, wide)]
    terms += _weight_terms(statistics, sensitivity, channels)
    if not terms:
        return {}
    least, most = _limits(statistics, sensitivity, channels)
    reach, effect = (_Entries(terms, side) for side in ("reaches", "effects"))
    logs = torch.zeros(channels.count, dtype=torch.float64)
    for _ in range(_ROUNDS):
        norms, reach_shares = reach.sums(logs, _NORM, _NORM)
        totals, effect_shares = effect.sums(logs, 1, -2)
        noise = norms ** (2 / _NORM) * totals
        (wider, narrower), (less, more) = (
            side.by_class(noise, shares, channels.count)
            for side, shares in ((reach, reach_shares), (effect, effect_shares))
        )
        pull = ((narrower + less + 1e-200) / (wider + more + 1e-200)).log() / (_NORM + 2)
        logs = (logs + pull.clamp(-1, 1)).clamp(least, most)
    return channels.spread((logs.exp() * 1000).round().div(1000).float())


class _Entries:
    """One side of all the terms, as flat arrays."""

    def __init__(self, terms: list[_Term], side: str) -> None:
        pairs = [(i, pair) for i, term in enumerate(terms) for pair in getattr(term, side)]
        lengths = torch.tensor([len(classes) for _, (classes, _) in pairs])
        self._terms = torch.tensor([i for i, _ in pairs]).repeat_interleave(lengths)
        self._signs = torch.tensor([term.sign for term in terms])[self._terms]
        self._classes, values = (torch.cat([pair[k] for _, pair in pairs]) for k in (0, 1))
        self._logs, self._count = values.double().log(), len(terms)

    def sums(self, logs: Tensor, power: int, gain_power: int) -> tuple[Tensor, Tensor]:
        """Each term's Σ value^power × g^(sign × gain_power), and each entry's share of it."""
        parts = (self._logs * power + logs[self._classes] * self._signs * gain_power).exp()
        sums = torch.bincount(self._terms, parts, self._count)
        return sums, (parts / sums[self._terms]).nan_to_num(0)

    def by_class(self, noise: Tensor, shares: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Each class's part in the noise of tensors, and in that of weights."""
        bins = self._classes + count * (self._signs < 0)
        parts = torch.bincount(bins, noise[self._terms] * shares, 2 * count)
        return parts[:count], parts[count:]


def _tensor_terms(
    statistics: Statistics,
    sensitivity: Sensitivity,
    channels: Channels,
    wide: Container[Group],
) -> Iterator[_Term]:
    for group in distinct(statistics.groups):
        if not any(node in channels.classes for node in group.members):
            continue
        observers = [statistics.observers[node] for node in group.exits]
        low, high = min(e.span[0] for e in observers), max(e.span[1] for e in observers)
        widest = max(high, -low) or 1.0
        steps = (1 << (16 if group in wide else 8)) * widest / (max(high, 0) - min(low, 0) or 1.0)
        reaches = [(n, _reach(e)) for n, e in zip(group.exits, observers, strict=True)]
        effects = []
        for node in group.sources:
            rms = sensitivity.powers[node].sqrt()
            reaches.append((node, (_SILENT_REACH * rms).clamp(max=widest)))
            effects.append((node, _doubted(sensitivity.effects[node], rms) / (12 * steps**2)))
        yield _Term(1, *([_classed(channels, *p) for p in pairs] for pairs in (reaches, effects)))


def _weight_terms(
    statistics: Statistics, sensitivity: Sensitivity, channels: Channels
) -> Iterator[_Term]:
    for conv, (node, *_) in convolutions(statistics.graph).items():
        classes, effect = channels.classes.get(node.inputs[0]), sensitivity.weights.get(conv)
        if classes is not None and effect and not conv.depthwise:
            sizes = conv.weight.abs().amax((1, 2))
            peaks = sizes.amax(1, keepdim=True)
            reach = (sizes / (peaks + 1e-30)).square().mean(0).sqrt()
            noise = (peaks.flatten() / _WEIGHT_STEPS).square() @ effect.rows / 12
            share = _doubted(effect.columns, reach) / (reach.max().square() + 1e-30)
            yield _Term(-1, [(classes, reach)], [(classes, share * noise)])


def _classed(channels: Channels, node: Node, values: Tensor) -> tuple[Tensor, Tensor]:
    return channels.classes.get(node, torch.full(values.shape, FIXED)), values


def _reach(observer: Observer) -> Tensor:
    """How far each channel goes: steadier than its maximum, which new samples would pass."""
    order = min(max(math.log2(observer.rows), 2), 16)
    peaks = torch.maximum(observer.highs, -observer.lows).double()
    return peaks.pow(order).mean(0).pow(1 / order).float()


def _doubted(effects: Tensor, sizes: Tensor) -> Tensor:
    squares = sizes.square() + 1e-30
    return effects + _DOUBT * ((effects * squares).mean() / squares).clamp(max=effects.mean())


def _limits(
    statistics: Statistics, sensitivity: Sensitivity, channels: Channels
) -> tuple[Tensor, Tensor]:
    """The logarithms of each class's least and greatest gain."""
    least = torch.full((channels.count,), 1 / _MAX_GAIN)
    most = torch.full((channels.count,), _MAX_GAIN)
    least[FIXED] = most[FIXED] = 1
    for node, classes in channels.classes.items():
        if isinstance(node.op, Clamp) and (limit := clamp_limit(node.op)) < torch.inf:
            observer = statistics.observers[node]
            peaks = torch.maximum(observer.highs.amax(0), -observer.lows.amin(0))
            if (power := sensitivity.powers.get(node.inputs[0])) is not None:
                peaks = peaks.maximum(_SILENT_REACH * power.sqrt())
            least[classes] = 1
            most.scatter_reduce_(0, classes, (limit / (_CLAMP_ROOM * peaks)).clamp(min=1), "amin")
    return least.double().log(), most.double().log()
