"""Each tensor's range: the one with the least error on samples that calibration did not see."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache

import torch
from torch import Tensor

from tosaic.ir import DType, Node, Quant, TensorType
from tosaic.ops import Clamp, Gather, Masked, Table
from tosaic.quantize.channels import Channels
from tosaic.quantize.groups import Group, is_real, preserves_scale
from tosaic.quantize.statistics import Statistics

Span = tuple[float, float]
EVERYTHING = (-math.inf, math.inf)

_CLIP_COST = 3.0
"""Clipping errs the same way in neighbouring values, so it costs this many times its square."""
_TAIL = 12
"""How many of the largest values show how fast a tail falls away."""
_MOST_CLIPPED = (5e-4, 5e-3)
"""The share of the values on each side: of most tensors, and of those that only tables read."""
_JUMPY = 20
_LEAST_KEPT = 0.7
"""A few huge slopes mean a jump, which would have fine steps at any price. It keeps this reach."""
_CAUTION = 1.25
"""Where a floor must hold on every sample, 8-bit ranges are this much wider than is best."""
_KNOTS = 513
_HEADROOM = 2.0
"""At 16 bits, a bit is better spent on values larger than any seen."""


class Ranges:
    def __init__(self, statistics: Statistics, channels: Channels, cautious: bool) -> None:
        self._channels = channels
        self._room = (1 + 0.5 / statistics.count**2) * (_CAUTION if cautious else 1)
        self._graph, self._observers = statistics.graph, statistics.observers
        self._groups = statistics.groups
        self._outputs = set(self._graph.outputs)
        self._masked = {group for x, group in self._groups.items() if isinstance(x.op, Masked)}
        self._curve = cache(self._tabulate)
        self._grid = cache(self._find_grid)
        self._possible: dict[Node, Span] = {}
        for node in self._graph.nodes:
            self._possible[node] = self._bounds(node)

    def choose(
        self, exits: Sequence[Node], dtype: DType, gains: dict[Node, Tensor], off_zero: bool = False
    ) -> TensorType:
        """One type for all of `exits`. With `off_zero`, its range may leave out zero."""
        spans = [self._useful(node, dtype, gains) for node in exits]
        low, high = _hull([*spans, *self._required(self._groups[exits[0]])])
        if gains.keys().isdisjoint(exits) and (grid := self._grid(tuple(exits))):
            seen = _hull([(0.0, 0.0), *(self._observers[node].span for node in exits)])
            for span in (_hull([seen, (low, high)]), seen):
                slack = 1 + 0.1 / dtype.max  # For `_tidy`; the far end is still within a step.
                if parts := math.floor(grid / covering(span, dtype).scale * slack):
                    return _starting_at(span[0], grid / parts, dtype)
        if off_zero and dtype is DType.INT8 and 1e-3 < (high - low) / (max(high, -low) or 1) < 0.7:
            return _starting_at(low, _tidy((high - low) / 255), dtype)
        return covering((low, high), dtype)

    def is_exact(self, group: Group, type: TensorType) -> bool:
        parts = (self._grid(group.exits) or 0) / type.scale
        return parts > 0.5 and abs(parts - round(parts)) < 1e-6

    def _useful(self, node: Node, dtype: DType, gains: dict[Node, Tensor]) -> Span:
        observer = self._observers[node]
        if self._groups[node] in self._masked:
            return 0.0, 0.0  # Its extremes are the mask's: see `_required`.
        lows, highs = (
            x * gains[node] if node in gains else x for x in (observer.lows, observer.highs)
        )
        low, high = (lows.min().item(), highs.max().item()) if node in gains else observer.span
        if dtype is DType.INT8:
            low, high = self._least_error(node, lows, highs, (low, high))
        else:
            low, high = _HEADROOM * min(low, 0.0), _HEADROOM * max(high, 0.0)
        span = _within((low, high), self._possible[node])
        return span if node in gains else _within(span, self._visible(node, dtype))

    def _least_error(self, node: Node, lows: Tensor, highs: Tensor, seen: Span) -> Span:
        observer, width = self._observers[node], seen[1] - seen[0]
        centre = 0.0 if seen[0] <= 0 <= seen[1] else sum(seen) / 2
        count, tables = observer.rows * observer.depth, self._only_tables(node)
        rounding = count / (12 * 255**2) / _CLIP_COST
        read: Callable[[Tensor], Tensor] = torch.clone
        if len(tables) == 1 and tables[0] not in self._channels.classes:
            read, step = tables[0].op.evaluate, width / 255 + 1e-30
            slopes = (
                read(observer.subsample + step / 2) - read(observer.subsample - step / 2)
            ) / step
            sharpness = slopes.square().mean().nan_to_num(0, 0).item()
            jumps = sharpness > _JUMPY * slopes.abs().mean().item() ** 2
        else:
            sharpness, jumps = 1.0, False
        ends = []
        for sign, tail in ((-1, lows), (1, highs)):
            depth = int(count * _MOST_CLIPPED[bool(tables)]) + 2 * _TAIL
            top = (sign * (tail.flatten() - centre)).topk(min(depth, tail.numel())).values
            results = read(centre + sign * top)
            widths = width - (top[0] - top).double()
            errors = _clipping(results) + rounding * sharpness * widths.square()
            best = int(errors.nan_to_num(math.inf).argmin())
            reach = top[best].item()
            if jumps:
                reach = max(reach, _LEAST_KEPT * top[0].item())
            if best < _TAIL:
                reach = max(reach, _extrapolated(top, rounding * width))
            ends.append(centre + sign * max(reach, 0.0) * self._room)
        return ends[0], ends[1]

    def _only_tables(self, node: Node) -> list[Node]:
        """A tensor's users, if they are all tables."""
        users = self._graph.users[node]
        only = node not in self._outputs and all(isinstance(r.op, Table) for r in users)
        return users if only else []

    def _required(self, group: Group) -> Iterable[Span]:
        for node in group.members:
            if isinstance(node.op, Masked):
                low, high = self._far(node.inputs[1])
                yield low - Masked.MARGIN, high
            elif isinstance(node.op, Gather) and node.inputs[0].value is not None:
                yield self._possible[node]  # Calibration meets few of an embedding's rows.

    def _far(self, node: Node) -> Span:
        """More than a tensor is likely ever to span."""
        if node not in self._observers:
            return self._possible[node]
        low, high = self._observers[node].span
        return _within((_HEADROOM * min(low, 0), _HEADROOM * max(high, 0)), self._possible[node])

    def _bounds(self, node: Node) -> Span:
        """What a node cannot leave, whatever the model is given."""
        if node.dtype is DType.BOOL:
            return 0.0, 1.0
        if node.value is not None:
            return float(node.value.min()), float(node.value.max())
        if isinstance(node.op, Table) and node not in self._channels.classes:
            y = self._curve(node)[1]
            return _within((y.min().item(), y.max().item()), self._resolved(node))
        if not (is_real(node) and preserves_scale(node)):
            return EVERYTHING
        span = _hull(self._possible[x] for x in node.inputs if x.dtype is DType.FLOAT32)
        return _within(span, (node.op.low, node.op.high)) if isinstance(node.op, Clamp) else span

    def _resolved(self, table: Node) -> Span:
        """Near a pole at zero, a table is no use past what it gives for one step of 16 bits."""
        source = table.inputs[0]
        if source not in self._observers:
            return EVERYTHING
        low, high = self._far(source)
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
        met = torch.cat([observer.subsample, torch.tensor(observer.span)])
        x = torch.cat([torch.linspace(*self._far(source), _KNOTS), met])
        return x, table.op.evaluate(x).nan_to_num(0.0, math.inf, -math.inf)

    def _visible(self, node: Node, dtype: DType) -> Span:
        """Beyond this, all that read a tensor are tables that have levelled off."""
        spans = [self._responsive(table, dtype) for table in self._only_tables(node)]
        return _hull(spans or [EVERYTHING])

    def _responsive(self, table: Node, dtype: DType) -> Span:
        x, y = self._curve(table)
        y = y.clamp(
            *self._resolved(table)
        )  # Beside a pole's full height, all else would look flat.
        met, y = y[_KNOTS:], y[:_KNOTS]
        bits = 16 if table.origin.wide else dtype.bits
        tolerance = (met.max() - met.min()) / 2**bits / 3
        above, below = (~((y - end).abs() <= tolerance) for end in (y[0], y[-1]))
        if not (above.any() and below.any()):
            return EVERYTHING
        first, last = int(above.nonzero()[0]), int(below.nonzero()[-1])
        return x[max(first - 1, 0)].item(), x[min(last + 1, _KNOTS - 1)].item()

    def _find_grid(self, exits: tuple[Node, ...]) -> float | None:
        observers = [self._observers[node] for node in exits]
        if not _common_step(observers[0].subsample):
            return None
        seen = [x.flatten() for e in observers for x in (e.subsample, e.lows, e.highs)]
        return _common_step(torch.cat(seen))


def _common_step(values: Tensor) -> float | None:
    """The step of which every value is a whole multiple, as in masks, counts and pixels."""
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


def _extrapolated(top: Tensor, budget: float) -> float:
    """The point that a Gaussian tail, fitted to the largest values, passes by `budget` in all."""
    count = min(_TAIL, len(top) // 2)
    squares = top[: count + 1].double().clamp(min=0).square().tolist()
    decay = sum(squares[:-1]) / count - squares[-1] if count else 0.0
    if decay <= 0 or budget <= 0:
        return 0.0
    excess = count * decay / (2 * math.sqrt(squares[0]))
    return math.sqrt(max(squares[-1] + decay * math.log(excess / budget), 0.0))


def covering(span: Span, dtype: DType) -> TensorType:
    """The finest type that holds a span, and zero."""
    low, high = _hull([span, (0.0, 0.0)])
    scale = (high - low) / 255 if dtype is DType.INT8 else max(high, -low) / dtype.max
    return _starting_at(low, _tidy(scale or 1 / dtype.max), dtype)


def _starting_at(low: float, scale: float, dtype: DType) -> TensorType:
    """Only 8-bit types have a zero point."""
    zero_point = round(-low / scale) - 128
    return TensorType((), dtype, Quant(scale, zero_point if dtype is DType.INT8 else 0))


def _tidy(scale: float) -> float:
    """Five digits read well, and hide the last bits, which differ between machines."""
    return float(f"{max(scale, 1e-30):.5g}")


def _hull(spans: Iterable[Span]) -> Span:
    lows, highs = zip(*spans, strict=True)
    return min(lows), max(highs)


def _within(span: Span, bounds: Span) -> Span:
    low, high = (min(max(end, bounds[0]), bounds[1]) for end in span)
    return low, high
