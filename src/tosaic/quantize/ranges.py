"""Each tensor's range: the one with the least error on samples that calibration did not see."""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from functools import cache

import torch
from torch import Tensor

from tosaic.ir import DType, Node, Precision, Quant, TensorType
from tosaic.ops import Clamp, Conv, Gather, Masked, Sum, Table, preserves_scale
from tosaic.quantize.channels import Channels
from tosaic.quantize.groups import Group, is_real, real_operands
from tosaic.quantize.statistics import Statistics

Range = tuple[float, float]
EVERYTHING = (-math.inf, math.inf)

_CLIP_COST = 3.0
"""Clipping errs the same way in neighbouring values, so it costs this many times its square."""
_TAIL = 12
"""How many of the largest values show how fast a tail falls away."""
_CLUSTER = 3
"""How many of a tail's values each of its samples holds. A layer's outputs give under 2."""
_MOST_CLIPPED = (5e-4, 5e-3)
"""The share of the values on each side: of most tensors, and of those that only tables read."""
_HIGH_STEP = 0.5
"""No smooth table crosses this share of its results within one 8-bit step."""
_STEP_RATIO = 20
_LEAST_KEPT = 0.7
"""A table whose mean squared gradient is this many times its squared mean has a step in it.

Its error would ask for any amount of clipping, so at least this share of the range is kept.
"""
_FLOOR_HEADROOM = 1.25
"""Where a floor must hold on every sample, 8-bit ranges are this much wider than is best."""
_FEWEST_FOR_A_DEVIATION = 32
"""With so many samples, a standard deviation is known to about an eighth."""
_KNOTS, _KNOT_SPACING = 513, 128
_LEAST_SUM = 2.0**-14
"""Of the largest that a sum can be. Where its terms cancel, a finer scale overflows RESCALE."""
_HEADROOM = 2.0
"""At 16 bits, a bit is better spent on values larger than any seen."""


class Ranges:
    def __init__(
        self, statistics: Statistics, channels: Channels, int32: Container[Node], cautious: bool
    ) -> None:
        self._channels, self._int32, self._mask_bounds = channels, int32, statistics.masks
        self._room = (1 + 0.5 / statistics.count**2) * (_FLOOR_HEADROOM if cautious else 1)
        self._graph, self._observers = statistics.graph, statistics.observers
        self._groups = statistics.groups
        self._outputs = set(self._graph.outputs)
        self._masked = {group for x, group in self._groups.items() if isinstance(x.op, Masked)}
        self._curve = cache(self._tabulate)
        self._lattice = cache(self._find_lattice)
        self._possible: dict[Node, Range] = {}
        for node in self._graph.nodes:
            self._possible[node] = self._bounds(node)

    def choose(
        self,
        exits: Sequence[Node],
        dtype: DType,
        equalization: dict[Node, Tensor],
        off_zero: bool = False,
    ) -> TensorType:
        """One type for all of `exits`. With `off_zero`, its range may leave out zero."""
        ranges = [self._observed(node, dtype, equalization) for node in exits]
        required = list(self._required(self._groups[exits[0]]))
        low, high = _hull(ranges + required)
        if equalization.keys().isdisjoint(exits) and (lattice := self._lattice(tuple(exits))):
            seen = _hull([(0.0, 0.0), *required, *(self._observers[node].range for node in exits)])
            for bounds in (_hull([seen, (low, high)]), seen):
                # For `_rounded_scale`; the far end is still within a step.
                slack = 1 + 0.1 / dtype.max
                if parts := math.floor(lattice / covering(bounds, dtype).scale * slack):
                    if dtype is DType.INT16 and parts > _KNOT_SPACING:  # Tables are exact there.
                        parts -= parts % _KNOT_SPACING
                    return _starting_at(bounds[0], lattice / parts, dtype)
        if off_zero and dtype is DType.INT8 and 1e-3 < (high - low) / (max(high, -low) or 1) < 0.7:
            return _starting_at(low, _rounded_scale((high - low) / 255), dtype)
        return covering((low, high), dtype)

    def is_exact(self, group: Group, type: TensorType) -> bool:
        parts = (self._lattice(group.exits) or 0) / type.scale
        return parts > 0.5 and abs(parts - round(parts)) < 1e-6

    def _observed(self, node: Node, dtype: DType, equalization: dict[Node, Tensor]) -> Range:
        observer = self._observers[node]
        if self._groups[node] in self._masked:
            return 0.0, 0.0  # Its extremes are the mask's: see `_required`.
        lows, highs = (
            x * equalization[node] if node in equalization else x
            for x in (observer.lows, observer.highs)
        )
        low, high = (
            (lows.min().item(), highs.max().item()) if node in equalization else observer.range
        )
        if dtype is DType.INT8:
            low, high = self._least_error(node, lows, highs, (low, high))
        else:
            low, high = _HEADROOM * min(low, 0.0), _HEADROOM * max(high, 0.0)
        bounds = _within((low, high), self._possible[node])
        return bounds if node in equalization else _within(bounds, self._unsaturated(node, dtype))

    def _least_error(self, node: Node, lows: Tensor, highs: Tensor, seen: Range) -> Range:
        observer, width = self._observers[node], seen[1] - seen[0]
        centre = 0.0 if seen[0] <= 0 <= seen[1] else sum(seen) / 2
        count, tables = observer.rows * observer.depth, self._only_tables(node)
        rounding = count / (12 * 255**2) / _CLIP_COST
        read: Callable[[Tensor], Tensor] = torch.clone
        if curved := len(tables) == 1 and tables[0] not in self._channels.classes:
            read, step = tables[0].op.evaluate, width / 255 + 1e-30
            gradients = (
                read(observer.subsample + step / 2) - read(observer.subsample - step / 2)
            ) / step
            sharpness = gradients.square().mean().nan_to_num(0, 0).item()
            jumps = sharpness > _STEP_RATIO * gradients.abs().mean().item() ** 2
            # Many values on the step itself, such as a padding's zeros, raise the mean too.
            low, high = read(observer.subsample).aminmax()
            jumps |= bool(gradients.abs().max() * step > _HIGH_STEP * (high - low) > 0)
        else:
            sharpness, jumps = 1.0, False
        # With few rows, a longer tail would pass from the largest channel to the next, and the gap
        # between their means would look like a spread.
        length, ends = min(_TAIL, max(observer.rows - 1, _TAIL // 2)), []
        for sign, tail in ((-1, lows), (1, highs)):
            depth = int(count * _MOST_CLIPPED[bool(tables)]) + 2 * _TAIL
            top = (sign * (tail.flatten() - centre)).topk(min(depth, tail.numel())).values
            results = read(centre + sign * top)
            widths = width - (top[0] - top).double()
            errors = _clipping(results) + rounding * sharpness * widths.square()
            best = int(errors.nan_to_num(math.inf).argmin())
            end = top[best].item()
            if curved:  # A tail holds a few values of each channel, so it hides how many lie past.
                some = sign * (observer.subsample - centre)
                end = max(end, some.quantile(max(1 - depth / count, 0)).item())
            if jumps:
                end = max(end, _LEAST_KEPT * top[0].item())
            if best < _TAIL:
                end = max(end, _extrapolated(top, length, rounding * width))
                if observer.peaks is not None and tail is (observer.lows, observer.highs)[sign > 0]:
                    peaks = observer.peaks[int(sign > 0)] - sign * centre
                    end = max(end, _by_samples(peaks, top, rounding * width))
                # Nothing after an output dilutes its clipping, so its tail gets a second model.
                source = self._groups[node].sources[0]
                if isinstance(source.op, Conv) and observer.moments is not None:
                    end = _by_elements(observer.moments, sign, centre, end, rounding * width)
                elif node in self._outputs and len(real_operands(source)) > 1:
                    end = max(end, _extrapolated_exponentially(top, length, rounding * width))
            ends.append(centre + sign * max(end, 0.0) * self._room)
        return ends[0], ends[1]

    def _only_tables(self, node: Node) -> list[Node]:
        """A tensor's users, if they are all tables."""
        users = self._graph.users[node]
        only = node not in self._outputs and all(isinstance(r.op, Table) for r in users)
        return users if only else []

    def _required(self, group: Group) -> Iterable[Range]:
        for node in group.members:
            if isinstance(node.op, Masked):
                low, high = self._padded(node.inputs[1])
                yield low - Masked.MARGIN, high
            elif node in self._mask_bounds:  # Clipping would weaken it.
                yield _hull(self._observers[x].range for x in group.exits)
            elif isinstance(node.op, Gather) and node.inputs[0].value is not None:
                yield self._possible[node]  # Calibration meets few of an embedding's rows.
            elif isinstance(node.op, Sum) and (x := node.inputs[0]) in self._observers:
                most = node.op.gain * x.size / node.size * max(map(abs, self._padded(x)))
                yield 0.0, _LEAST_SUM * most

    def _padded(self, node: Node) -> Range:
        """A range with headroom, which a tensor is unlikely ever to leave."""
        if node not in self._observers:
            return self._possible[node]
        low, high = self._observers[node].range
        return _within((_HEADROOM * min(low, 0), _HEADROOM * max(high, 0)), self._possible[node])

    def _bounds(self, node: Node) -> Range:
        """The range that a node stays in, whatever the model is given."""
        if node.dtype is DType.BOOL:
            return 0.0, 1.0
        if node.value is not None:
            return float(node.value.min()), float(node.value.max())
        if isinstance(node.op, Table) and node not in self._channels.classes:
            y = self._curve(node)[1]
            return _within((y.min().item(), y.max().item()), self._pole_bound(node))
        if not (is_real(node) and preserves_scale(node)):
            return EVERYTHING
        bounds = _hull(self._possible[x] for x in node.inputs if x.dtype is DType.FLOAT32)
        return (
            _within(bounds, (node.op.low, node.op.high)) if isinstance(node.op, Clamp) else bounds
        )

    def _pole_bound(self, table: Node) -> Range:
        """Near a pole at zero, a table is no use past what it gives for one step of 16 bits."""
        source = table.inputs[0]
        if source not in self._observers or source in self._int32:
            return EVERYTHING
        low, high = self._padded(source)
        x = torch.tensor([high, low]) / DType.INT16.max
        near, further = table.op.evaluate(torch.stack([x, 4 * x])[:, x != 0]).abs()
        if len(near) and bool((near > 1.5 * further).all()):
            return -near.max().item(), near.max().item()
        return EVERYTHING

    def _tabulate(self, table: Node) -> tuple[Tensor, Tensor]:
        """A table's operands and results: on an even grid, and then at values that it met."""
        source = table.inputs[0]
        if source not in self._observers:
            return (x := torch.tensor([False, True])), table.op.evaluate(x)
        observer = self._observers[source]
        met = torch.cat([observer.subsample, torch.tensor(observer.range)])
        x = torch.cat([torch.linspace(*self._padded(source), _KNOTS), met])
        return x, table.op.evaluate(x).nan_to_num(0.0, math.inf, -math.inf)

    def _unsaturated(self, node: Node, dtype: DType) -> Range:
        """The range outside which all of a tensor's users are tables that have levelled off."""
        ranges = [self._unsaturated_for(table, dtype) for table in self._only_tables(node)]
        return _hull(ranges or [EVERYTHING])

    def _unsaturated_for(self, table: Node, dtype: DType) -> Range:
        x, y = self._curve(table)
        y = y.clamp(
            *self._pole_bound(table)
        )  # Beside a pole's full height, all else would look flat.
        met, y = y[_KNOTS:], y[:_KNOTS]
        bits = 16 if table.precision is Precision.HIGH else dtype.bits
        tolerance = (met.max() - met.min()) / 2**bits / 3
        above, below = (~((y - end).abs() <= tolerance) for end in (y[0], y[-1]))
        if not (above.any() and below.any()):
            return EVERYTHING
        first, last = int(above.nonzero()[0]), int(below.nonzero()[-1])
        return x[max(first - 1, 0)].item(), x[min(last + 1, _KNOTS - 1)].item()

    def _find_lattice(self, exits: tuple[Node, ...]) -> float | None:
        observers = [self._observers[node] for node in exits]
        if not _common_divisor(observers[0].subsample):
            return None
        seen = [x.flatten() for e in observers for x in (e.subsample, e.lows, e.highs)]
        return _common_divisor(torch.cat(seen))


def _common_divisor(values: Tensor) -> float | None:
    """The number of which every value is a whole multiple, as in masks, counts and pixels."""
    levels = torch.cat([values, torch.zeros(1)]).unique()
    top = levels.abs().max().item()
    if not top or (top < 1 << 15 and torch.equal(levels, levels.round())):
        return 1.0
    count = round(top / levels.diff().min().item())
    if count > 255:
        return None
    steps = levels * (count / top)
    return top / count if (steps - steps.round()).abs().max() < 0.01 else None


def _clipping(results: Tensor) -> Tensor:
    """For each value of a tail, the summed squared error if all beyond it gave its result."""
    results = (results - results[0]).double()
    sums, squares = results.cumsum(0), results.square().cumsum(0)
    return squares - 2 * results * sums + torch.arange(1, len(results) + 1) * results.square()


def _extrapolated(top: Tensor, length: int, budget: float) -> float:
    """The point that a Gaussian tail, fitted to the largest values, passes by `budget` in all."""
    count = min(length, len(top) // 2)
    squares = top[: count + 1].double().clamp(min=0).square().tolist()
    decay = sum(squares[:-1]) / count - squares[-1] if count else 0.0
    if decay <= 0 or budget <= 0:
        return 0.0
    excess = count * decay / (2 * math.sqrt(squares[0]))
    return math.sqrt(max(squares[-1] + decay * math.log(excess / budget), 0.0))


def _extrapolated_exponentially(top: Tensor, length: int, budget: float) -> float:
    """Likewise, for a tail that is heavier than a Gaussian's, as where two tensors combine."""
    count = min(length, len(top) // 2)
    decay = (top[:count] - top[count]).mean().item() if count else 0.0
    if decay <= 0 or budget <= 0:
        return 0.0
    return top[count].item() + decay * math.log(count * decay / budget)


def _by_samples(peaks: Tensor, top: Tensor, budget: float) -> float:
    """Likewise, from each sample's largest value, where a sample's large values come together."""
    if len(peaks) < _TAIL:  # Many values pass the weakest of a few samples' peaks by chance.
        return 0.0
    first = peaks[: _TAIL // 2]
    together = (top >= first[-1]).sum().item() / len(first)
    return _extrapolated(peaks, _TAIL, budget / together) if together > _CLUSTER else 0.0


def _by_elements(moments: Tensor, sign: int, centre: float, least: float, budget: float) -> float:
    """Likewise, with a Gaussian for each element, which suits a layer's sums of many terms."""
    count, total, squares = moments.double()
    if count[0] < _FEWEST_FOR_A_DEVIATION or least <= 0:
        return least
    deviation = (squares / count - (total / count).square()).clamp(min=1e-60).sqrt()
    ends = least * torch.linspace(1, 2, 33)[:, None]
    z = (ends - sign * (total / count - centre)) / deviation
    excess = torch.exp(-z.square() / 2) / math.sqrt(2 * math.pi) - z * torch.special.ndtr(-z)
    return ends[int(((count * deviation * excess).sum(1)[:-1] > budget).sum())].item()


def covering(bounds: Range, dtype: DType) -> TensorType:
    """The finest type that holds a range, and zero."""
    low, high = _hull([bounds, (0.0, 0.0)])
    scale = (high - low) / 255 if dtype is DType.INT8 else max(high, -low) / dtype.max
    return _starting_at(low, _rounded_scale(scale or 1 / dtype.max), dtype)


def _starting_at(low: float, scale: float, dtype: DType) -> TensorType:
    """Only 8-bit types have a zero point."""
    zero_point = round(-low / scale) - 128
    return TensorType((), dtype, Quant(scale, zero_point if dtype is DType.INT8 else 0))


def _rounded_scale(scale: float) -> float:
    """Five digits read well, and hide the last bits, which differ between machines."""
    return float(f"{max(scale, 1e-30):.5g}")


def _hull(ranges: Iterable[Range]) -> Range:
    lows, highs = zip(*ranges, strict=True)
    return min(lows), max(highs)


def _within(bounds: Range, limits: Range) -> Range:
    low, high = (min(max(end, limits[0]), limits[1]) for end in bounds)
    return low, high
