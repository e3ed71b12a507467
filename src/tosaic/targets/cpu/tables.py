"""The CPU's look-up tables, stored as weights are: integers, and a scale for each row."""

from weakref import WeakKeyDictionary

from tosaic import ops
from tosaic.ir import DType, Graph, Node, Op, Quant, TensorType, constant, rebuild
from tosaic.ops.host import OnCpu

_LEAST_DEPTH = 8
"""In shorter rows, the scales would take a third of the memory."""
_MOST_AT_16_BITS = 1 << 16
"""A table of more elements has 8 bits even where activations have 16, as weights do."""
_rounded: WeakKeyDictionary[Op, dict[DType, tuple[Node, Node]]] = WeakKeyDictionary()


def is_table(x: Node) -> bool:
    return x.value is not None and x.dtype is DType.FLOAT32 and x.shape[-1] >= _LEAST_DEPTH


def quantise_tables(graph: Graph) -> Graph:
    """A table whose rows stay in float is left as it is."""

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node:
        gathers = isinstance(node.op, OnCpu) and isinstance(node.op.op, ops.Gather)
        if not (gathers and node.type.quant and is_table(inputs[0])):
            return node.reading(inputs)
        wide = node.dtype.bits > 8 and inputs[0].size <= _MOST_AT_16_BITS
        parts = _as_integers(inputs[0], DType.INT16 if wide else DType.INT8)
        product = OnCpu(ops.Mul(), (DType.FLOAT32,) * 3)
        return product(*(node.op(x, inputs[1]) for x in parts)).typed(node.type)

    return rebuild(graph, visit)


def _as_integers(table: Node, dtype: DType) -> tuple[Node, Node]:
    known = _rounded.setdefault(table.op, {})
    if dtype not in known:
        assert table.value is not None
        scales = (table.value.abs().amax(-1, keepdim=True) / dtype.max).clamp(min=1e-30)
        whole = constant((table.value / scales).round_(), dtype)
        known[dtype] = whole.typed(TensorType(table.shape, dtype, Quant(1.0))), constant(scales)
    return known[dtype]
