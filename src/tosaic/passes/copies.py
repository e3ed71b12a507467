"""Where Vela would copy a tensor, this copies it faster, or shows that no copy is needed."""

from tosaic import tosa
from tosaic.ir import DType, Match, Node, Op, rewrite
from tosaic.ops.lowering import copied, is_port
from tosaic.targets import EthosU, costs

_WRITES_NO_SLICE = (
    tosa.Reshape | tosa.Slice | tosa.Concat | tosa.Tile | tosa.Transpose | tosa.Gather
)


def _faster(x: Node, npu: EthosU) -> Node:
    """From DRAM, Vela's own copy makes better use of the bursts."""
    in_sram = not npu.dedicated_sram or (not is_port(x) and costs.stays_in_sram(npu, 2 * x.size))
    return copied(x) if in_sram and x.value is None and x.dtype in (DType.INT8, DType.INT16) else x


@rewrite(tosa.Concat)
def copy_into_place(m: Match[tosa.Concat], npu: EthosU) -> Node | None:
    """An operation writes straight into a concatenation only if nothing else reads its result."""
    parts = (
        x
        if x.inputs and m.private(x) and not isinstance(x.op, _WRITES_NO_SLICE)
        else _faster(x, npu)
        for x in m.inputs
    )
    return m.node.reading(parts)


@rewrite(tosa.Reshape, tosa.Transpose)
def copy_before_moving(m: Match[Op], npu: EthosU) -> Node | None:
    """Neither can read a slice, and a reshape cannot share its operand with other readers."""
    x = m.x
    if isinstance(m.op, tosa.Reshape) and not m.private(x):
        if _without_leading_ones(x) == _without_leading_ones(m.node):
            return m.op(tosa.Slice((0,) * x.rank, x.shape)(x))  # Vela hands this to the reader.
    elif not isinstance(x.op, tosa.Slice) or x.shape == x.inputs[0].shape:
        return None
    return m.node.reading([_faster(x, npu)])


def _without_leading_ones(x: Node) -> tuple[int, ...]:
    return x.shape[next((i for i, size in enumerate(x.shape) if size > 1), x.rank) :]


RULES = (copy_into_place, copy_before_moving)
