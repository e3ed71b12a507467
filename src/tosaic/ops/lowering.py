"""What every lowering shares: the target, choices among lowerings, and changes of scale."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch

from tosaic import tosa
from tosaic.ir import DType, Input, Node, Origin, Quant, Shape, TensorType, constant, current_origin
from tosaic.targets import Target
from tosaic.tosa.fixed_point import split_scale

T = TypeVar("T")
UNIT = Quant(1.0)


@dataclass(frozen=True)
class Choice:
    cycles: list[float]
    """The cost model's estimate for each option, best first."""
    origins: set[Origin] = field(default_factory=set)

    def regret(self, rank: int) -> float:
        return self.cycles[rank] / self.cycles[0] - 1


@dataclass
class Lowering:
    target: Target
    forced: Mapping[Hashable, int] = field(default_factory=dict)
    """For a choice, the rank of the option to take instead of the cost model's best."""
    striped: bool = False
    """Whether stripes must be able to pass from layer to layer, which a reshape would prevent."""
    offered: dict[Hashable, Choice] = field(default_factory=dict)
    shared: dict[Hashable, Any] = field(default_factory=dict)
    shares_input: bool = False
    """Whether others read the first operand too. Vela copies such a tensor to reshape it."""

    @property
    def floating(self) -> bool:
        return self.target.floating

    def choose(self, key: Hashable, costs: Mapping[T, float]) -> T:
        """One of several lowerings that give the same bits. Equal keys get equal answers."""
        ranked = sorted(costs, key=costs.__getitem__)
        if len(ranked) > 1:
            choice = self.offered.setdefault(key, Choice([costs[option] for option in ranked]))
            choice.origins.add(current_origin())
        return ranked[min(self.forced.get(key, 0), len(ranked) - 1)]

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Shares a constant among the nodes that need it, such as the steps of a recurrence."""
        if key not in self.shared:
            self.shared[key] = make()
        result: T = self.shared[key]
        return result

    def operand(self, x: Node, dtype: DType, step: float = 1.0) -> Node:
        """`x` as it is stored. A real constant is encoded at `dtype`, over its own range.

        Zeros have no range, so they get `step`.
        """
        if not is_real_constant(x):
            return x
        assert x.value is not None
        if self.floating:
            return convert(x, TensorType((), DType.FLOAT32))
        if x.dtype is not DType.FLOAT32:
            return convert(
                x, TensorType((), DType.INT8 if x.dtype is DType.BOOL else x.dtype, UNIT)
            )
        low, high = min(x.value.min().item(), 0.0), max(x.value.max().item(), 0.0)
        if dtype is DType.INT8:
            scale = (high - low) / 255 or step
            return convert(x, TensorType((), dtype, Quant(scale, round(-low / scale) - 128)))
        return convert(x, TensorType((), dtype, Quant(max(high, -low) / dtype.max or step)))

    def operands(self, *inputs: Node) -> list[Node]:
        """Each input as it is stored, with constants as wide as the widest other input."""
        others = [x.type for x in inputs if not is_real_constant(x)]
        dtype = DType.INT16 if any(x.dtype is DType.INT16 for x in others) else DType.INT8
        return [self.operand(x, dtype, others[0].scale if others else 1.0) for x in inputs]

    def widen(self, x: Node, scale: float) -> Node:
        """`x` in the type that TOSA's arithmetic takes, with no zero point."""
        if self.floating:
            return convert(x, TensorType((), DType.FLOAT32))
        return convert(x, TensorType((), DType.INT32, Quant(scale)))


def is_real_constant(x: Node) -> bool:
    return x.value is not None and x.type.quant is None


def scaled(x: Node, factor: float) -> Node:
    """The same stored values, standing for `factor` times as much. `convert` settles the debt."""
    return x.typed(replace(x.type, quant=Quant(x.type.scale * factor, x.type.zero_point)))


def convert(x: Node, like: TensorType) -> Node:
    """`x` in the element type and scale of `like`, rounded once and saturated."""
    wanted = like.shaped(x.shape)
    if x.value is not None and is_real_constant(x):
        return constant(wanted.encode(x.value), wanted.dtype).typed(wanted)
    factor = x.type.scale / wanted.scale
    if wanted.dtype is DType.FLOAT32:
        if factor != 1:
            x = tosa.Mul()(x, constant(torch.full((1,) * x.rank, factor)))
        return x.typed(wanted)
    if (x.dtype, x.type.zero_point) == (wanted.dtype, wanted.zero_point) and abs(factor - 1) < 1e-9:
        return x.typed(wanted)
    return rescale(x, [factor], wanted)


def rescale(x: Node, factors: list[float], like: TensorType) -> Node:
    """Multiplies the stored values by one factor, or by one for each channel."""
    # RESCALE is undefined for results past 30 bits. At this factor, all but 0 saturate already.
    most = {8: 256, 16: 2**15 - 0.25}.get(like.dtype.bits, 2**29)
    factors = [min(factor, most) for factor in factors]
    multipliers, shifts = split_scale(factors, 16 if x.dtype is DType.INT48 else 32)
    op = tosa.Rescale(like.dtype, multipliers, shifts, x.type.zero_point, like.zero_point)
    arithmetic = x.dtype is DType.INT32 and isinstance(x.op, tosa.Elementwise | tosa.Mul)
    if arithmetic and like.dtype.bits <= 16 and _reach(x) >= 1 << min(shifts) - 1:
        limit = (1 << min(shifts) - 1) - 1  # Far past where the result saturates.
        for opcode, bound in (("MINIMUM", limit), ("MAXIMUM", -limit)):
            x = tosa.Elementwise(opcode)(x, constant(torch.full((1,) * x.rank, bound), x.dtype))
    return op(x).typed(like.shaped(x.shape))


def _reach(x: Node) -> float:
    """How far from zero a sum or a product of widened operands can be; 0 if that is unknown."""
    match x.op:
        case tosa.Rescale() as op if x.inputs[0].dtype.bits <= 16:
            most = abs(op.input_zp) - x.inputs[0].dtype.min
            return most * op.multiplier[0] / (1 << op.shift[0])
        case tosa.Mul() | tosa.Elementwise("ADD" | "SUB"):
            reaches = [_reach(y) for y in x.inputs if isinstance(y.op, tosa.Rescale)]
            return math.prod(reaches) if isinstance(x.op, tosa.Mul) else sum(reaches)
    return 0.0


def at_16_bits(x: Node) -> Node:
    if x.dtype is not DType.INT8:
        return x
    return convert(x, TensorType((), DType.INT16, Quant(x.type.scale / 128)))


def copied(x: Node) -> Node:
    """The larger of `x` and the lowest value: the NPU copies twice as fast so as any other way."""
    if x.dtype is DType.INT32:
        return tosa.Elementwise("ADD")(x, constant(torch.zeros((1,) * x.rank), x.dtype))
    lowest = constant(torch.full((1,) * x.rank, x.dtype.min), x.dtype)
    larger = tosa.Elementwise("MAXIMUM")(unscaled(x, DType.INT32), unscaled(lowest, DType.INT32))
    return unscaled(larger, x.dtype).typed(x.type)


def unscaled(x: Node, dtype: DType, zero_point: int = 0) -> Node:
    """The stored values, less `zero_point`, in another element type."""
    return tosa.Rescale(dtype, *split_scale([1.0], 32), zero_point, 0)(x)


def times_one(x: Node, zero_point: int) -> Node:
    """The stored values, less `zero_point`, as a 32-bit product that a RESCALE can join."""
    one = constant(torch.ones((1,) * x.rank), x.dtype)
    return tosa.Mul()(unscaled(x, DType.INT32, zero_point), unscaled(one, DType.INT32))


def differ_by_leading_ones(x: Node, y: Node) -> bool:
    """Whether two shapes are the same, but for axes of size 1 at their start."""
    rank = max(x.rank, y.rank)
    return (1,) * (rank - x.rank) + x.shape == (1,) * (rank - y.rank) + y.shape


def is_port(x: Node) -> bool:
    while isinstance(x.op, tosa.Reshape | tosa.Slice):
        x = x.inputs[0]
    return isinstance(x.op, Input)


def reshaped(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else tosa.Reshape(shape)(x)


def sliced(x: Node, axis: int, start: int, stop: int) -> Node:
    if stop - start == x.shape[axis]:
        return x
    starts = tuple(start * (i == axis) for i in range(x.rank))
    return tosa.Slice(starts, (*x.shape[:axis], stop - start, *x.shape[axis + 1 :]))(x)


def joined(parts: list[Node], axis: int) -> Node:
    """A concatenation of any number of parts, although TOSA's takes at most 64."""
    while len(parts) > 1:
        batches = [parts[i : i + 64] for i in range(0, len(parts), 64)]
        parts = [tosa.Concat(axis)(*batch) if len(batch) > 1 else batch[0] for batch in batches]
    return parts[0]


def filled(like: TensorType, shape: Shape, real: float = 0.0) -> Node:
    return convert(constant(torch.full(shape, real)), like)
