"""What the user states about ports, as changes to the graph."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from tosaic import ops
from tosaic.choices import choose
from tosaic.errors import InvalidInput
from tosaic.importers.torch import Imported, Tensorlike
from tosaic.ir import DType, Graph, Input, Node, Origin, Quant, TensorType, located, rebuild, wide
from tosaic.ops.port_types import Convert, signed
from tosaic.ports.camera import WHITE, Camera, Feed, dtype_name
from tosaic.targets import Target


@dataclass(frozen=True)
class PortType:
    """How the device stores an input or an output: real = (stored − zero_point) × scale.

    Args:
        dtype: "int8", "uint8" or "int16".
        scale: By default the compiler chooses it, and the zero point with it.
        zero_point: 0 by default, and always for int16.
    """

    dtype: str
    scale: float | None = None
    zero_point: int = 0

    def __post_init__(self) -> None:
        name = choose("type of port", dtype_name(self.dtype), ["int8", "uint8", "int16"])
        dtype, scale, zero_point = DType[name.upper()], self.scale, self.zero_point
        if scale is None and zero_point:
            raise InvalidInput("a zero point needs a scale", "give both, or neither")
        if scale is not None and (isinstance(scale, str) or not 0 < scale < math.inf):
            raise InvalidInput(f"a port's scale cannot be {scale!r}", "give a number above 0")
        if zero_point not in ([0] if name == "int16" else range(dtype.min, dtype.max + 1)):
            fix = "give 0 for int16, and otherwise a whole number that the type can hold"
            raise InvalidInput(f"{zero_point} cannot be a zero point of {name}", fix)
        vars(self).update(dtype=name, scale=scale and float(scale), zero_point=int(zero_point))


@dataclass(frozen=True)
class Statements:
    """By position among the model's inputs, and among its outputs."""

    feeds: Mapping[int, Feed]
    inputs: Mapping[int, PortType]
    outputs: Mapping[int, PortType]
    floating: bool

    @staticmethod
    def about(
        imported: Imported, ports: Mapping[str, Camera | PortType], target: Target
    ) -> "Statements":
        sides = imported.inputs, imported.outputs
        names = [x.name for side in sides for x in side]
        ports = {k if k in names else choose("port", k, names): v for k, v in ports.items()}
        feeds = {
            i: Feed(camera, x.name, x.shape, x.torch_dtype)
            for i, x in enumerate(imported.inputs)
            if isinstance(camera := ports.get(x.name), Camera)
        }
        for name, stated in ports.items():
            if not isinstance(stated, PortType) and name not in (f.name for f in feeds.values()):
                raise InvalidInput(
                    f"port {name} cannot be {stated!r}",
                    "give a tosaic.PortType, or for an input a tosaic.Camera",
                )
        inputs, outputs = (_port_types(side, ports, target) for side in sides)
        inputs |= {i: _frame_type(feed, target) for i, feed in feeds.items()}
        return Statements(feeds, inputs, outputs, target.floating)

    def zero_level(self, index: int) -> int:
        """The graph takes a frame as its levels less this one."""
        return self.inputs[index].zero_point - self.feeds[index].black

    def pinned(self, graph: Graph, fine: bool) -> Graph:
        """The float graph, reading frames, and with a pin that tells the quantiser each type.

        Unless the graph is `fine`, the level that is nearest to the mean will do as padding.
        """
        entries: dict[Node, Node] = {}
        inputs = list(graph.inputs)
        for i, stated in self.inputs.items():
            x = inputs[i]
            if feed := self.feeds.get(i):
                inputs[i] = Input(feed.name, TensorType(x.shape, DType.FLOAT32))()
                with located(_first_use(graph, x)), wide(fine):
                    real = inputs[i] if self.floating else _pin(inputs[i], stated)
                    entries[x] = ops.cast(_normalized(real, feed, self.zero_level(i)), x.dtype)
            else:
                entries[x] = _pin(x, stated)

        def visit(node: Node, operands: tuple[Node, ...]) -> Node:
            # Pixels are whole, so a uint8 model may move them and cast them as reals.
            frame = [x.inputs[0] for x in operands if x in whole]
            if frame and (node.op == ops.Cast(DType.FLOAT32)):
                return frame[0]
            if frame and isinstance(node.op, ops.Permute | ops.Reshape | ops.Take):
                whole.add(moved := ops.cast(node.op(*frame), node.dtype))
                return moved
            return entries.get(node) or node.reading(operands)

        whole = {x for x in entries.values() if isinstance(x.op, ops.Cast)}
        outputs = rebuild(graph, visit).outputs
        return Graph(
            tuple(inputs), tuple(_pin(y, self.outputs.get(i)) for i, y in enumerate(outputs))
        )

    def stored(self, graph: Graph, state_count: int) -> Graph:
        """The typed graph, with each port in its stated type, and state the same at both ends."""
        inputs = [x.typed(_stated_type(x, self.inputs.get(i))) for i, x in enumerate(graph.inputs)]
        ports = dict(zip(graph.inputs, inputs, strict=True))

        def visit(node: Node, operands: tuple[Node, ...]) -> Node:
            if ports.get(node, node) is node:
                return node.reading(operands)
            with located(_first_use(graph, node)):
                if self.floating:
                    return _as_real(ports[node])
                return Convert()(ports[node]).typed(node.type)

        outputs = list(rebuild(graph, visit).outputs)
        for i, y in enumerate(outputs):
            later = i - len(outputs)
            carried = later >= -state_count
            with located(y.origin):
                wanted = inputs[later].type if carried else _stated_type(y, self.outputs.get(i))
                outputs[i] = y if y.type == wanted else Convert()(y).typed(wanted)
        return Graph(tuple(inputs), tuple(outputs))


def _first_use(graph: Graph, x: Node) -> Origin:
    """The report charges the work on an input to the module that reads it."""
    return next(iter(graph.users[x]), x).origin


def _port_types(
    tensors: Sequence[Tensorlike], ports: Mapping[str, Camera | PortType], target: Target
) -> dict[int, PortType]:
    types = {}
    for i, x in enumerate(tensors):
        if not isinstance(stated := ports.get(x.name), PortType):
            continue
        if target.floating:
            cause = f"{target} computes in float32, so port {x.name} is not quantised"
            raise InvalidInput(cause, "leave out its type, or choose an integer target")
        if not x.torch_dtype.is_floating_point and stated.scale is not None:
            cause = f"port {x.name} is {x.torch_dtype}, and whole numbers have no scale"
            raise InvalidInput(cause, "give its type alone")
        types[i] = stated if x.torch_dtype.is_floating_point else replace(stated, scale=1)
    return types


def _frame_type(feed: Feed, target: Target) -> PortType:
    """A convolution pads with the zero point, so that is best at the mean.

    But Vela reads uint8 without a pass of its own only if the zero point is 128.
    """
    neutral = min(max(round(feed.neutral.mean().item()), 0), WHITE) + feed.black
    zero_point = 0 if target.floating else 128 if feed.camera.dtype == "uint8" else neutral
    return PortType(feed.camera.dtype, 1, zero_point)


def _normalized(frame: Node, feed: Feed, zero_level: int) -> Node:
    """Later passes fold the order, the gain and, where padding allows, the offset into weights."""
    offset = (zero_level - feed.neutral) * feed.gain
    x = ops.channel_affine(frame, feed.axis, feed.gain.float(), offset.float())
    return ops.take(x, feed.axis, feed.swapped(torch.arange(feed.channels)).tolist())


def _pin(x: Node, stated: PortType | None) -> Node:
    if stated is None or x.dtype is not DType.FLOAT32:
        return x
    stored = signed(_stated_type(x, stated))
    with located(x.origin):
        return ops.Constraint(stored.dtype, stored.quant if stated.scale else None)(x)


def _stated_type(x: Node, stated: PortType | None) -> TensorType:
    """Where no scale is stated, the one that covers what the quantiser chose for `x`."""
    if stated is None:
        return x.type
    dtype = DType[stated.dtype.upper()]
    if stated.scale is not None:
        return TensorType(x.shape, dtype, Quant(stated.scale, stated.zero_point))
    if x.type.quant and x.dtype.bits == dtype.bits:
        return TensorType(
            x.shape, dtype, Quant(x.type.scale, x.type.zero_point + dtype.min - x.dtype.min)
        )
    ends = x.type.decode(torch.tensor([x.dtype.min, x.dtype.max])) if x.value is None else x.value
    low, high = min(ends.min().item(), 0), max(ends.max().item(), 0)
    if dtype is DType.INT16:
        return TensorType(x.shape, dtype, Quant(max(high, -low) / dtype.max or 1.0))
    scale = (high - low) / 255 or 1.0
    return TensorType(x.shape, dtype, Quant(scale, round(-low / scale) + dtype.min))


def _as_real(port: Node) -> Node:
    """Float TOSA reads every byte as signed, so 128 to 255 arrive 256 too low."""
    x = ops.Cast(DType.FLOAT32)(port)
    if port.dtype is not DType.UINT8:
        return x
    return ops.Add((1, -256))(x, ops.Function("FLOOR")(ops.mul(x, 1 / 256)))
