"""Between the type that a port is stored in and the one that the graph computes in."""

from dataclasses import dataclass, replace

from torch import Tensor

from tosaic import tosa
from tosaic.ir import DType, Node, Quant, TensorType
from tosaic.ops.lowering import Lowering, convert, reshaped
from tosaic.ops.op import Pointwise
from tosaic.targets import costs
from tosaic.tosa.fixed_point import split_scale


@dataclass(frozen=True, eq=False)
class Convert(Pointwise):
    """The same values in another type. No other operator reads or writes uint8."""

    def evaluate(self, x: Tensor) -> Tensor:
        return x

    def lower(self, b: Lowering, out: TensorType, x: Node) -> Node:
        x = _change_sign(x, signed(x.type)) if x.dtype is DType.UINT8 else x
        x = convert(x, signed(out))
        return _change_sign(x, out) if out.dtype is DType.UINT8 else x


def signed(x: TensorType) -> TensorType:
    """The int8 type with the same values as a uint8 one. Any other type is its own."""
    if x.dtype is not DType.UINT8:
        return x
    return replace(x, dtype=DType.INT8, quant=Quant(x.scale, x.zero_point - 128))


def _change_sign(x: Node, out: TensorType) -> Node:
    """Vela fuses this into its neighbour if int8's zero point is 0. If not, it is a pass."""
    unsigned = x.dtype is DType.UINT8
    zero_points = x.type.zero_point, out.zero_point
    op = tosa.Rescale(
        DType.INT8,
        *split_scale([1.0], 32),
        *((z + 128) % 256 - 128 for z in zero_points),
        input_unsigned=unsigned,
        output_unsigned=not unsigned,
    )
    if x.shape[-1] < costs.FULL_DEPTH and x.size % costs.FULL_DEPTH == 0 and 128 not in zero_points:
        x = reshaped(x, (x.size // costs.FULL_DEPTH, costs.FULL_DEPTH))
    return reshaped(op(x), out.shape).typed(out)
