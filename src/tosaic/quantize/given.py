"""Types for a model that arrives with its scales, and so needs no calibration."""

from tosaic.errors import InvalidInput
from tosaic.ir import DType, Graph, Node, Quant, TensorType, rebuild
from tosaic.ops import Conv, Pin


def apply_given_scales(graph: Graph, state_count: int) -> Graph:
    types: dict[Node, TensorType] = {}
    outputs = set(graph.outputs)
    for node in reversed(graph.nodes):  # A value is made in the type that it will be rounded to.
        wanted = {types.get(r) if _moves(r) else None for r in graph.readers[node]}
        if isinstance(node.op, Pin) and node.op.dtype and node.op.quant:
            types[node] = TensorType((), node.op.dtype, node.op.quant)
        elif len(wanted) == 1 and node not in outputs and (only := wanted.pop()):
            types[node] = only
        elif not graph.readers[node] and node not in outputs:
            types[node] = TensorType((), DType.INT8, Quant(1.0))

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.value is not None:
            return node
        if node.dtype is not DType.FLOAT32:
            like = TensorType(
                (), DType.INT8 if node.dtype is DType.BOOL else node.dtype, Quant(1.0)
            )
        else:
            like = types.get(node) or _derived(node, inputs)
        return node.reading(inputs).typed(like.shaped(node.shape))

    typed = rebuild(graph, visit)
    for i in range(1, state_count + 1):
        if typed.inputs[-i].type != typed.outputs[-i].type:
            raise _not_given("a buffer that it mutates")
    return typed


def _moves(node: Node) -> bool:
    return bool(getattr(node.op, "moves", False))


def _derived(node: Node, inputs: tuple[Node, ...]) -> TensorType:
    """The type of a step inside one of the model's operators, such as a resize along one axis."""
    pairs = zip(inputs, node.inputs, strict=True)
    reals = [x for x, before in pairs if before.dtype is DType.FLOAT32]
    if _moves(node) and len({x.type.shaped(()) for x in reals}) == 1 and reals[0].type.quant:
        return reals[0].type
    if isinstance(node.op, Conv) and _averages(node.op):
        (x,) = reals
        reach = (
            max(x.dtype.max - x.type.zero_point, x.type.zero_point - x.dtype.min)
        ) * x.type.scale
        return TensorType((), DType.INT16, Quant(reach / DType.INT16.max))
    raise _not_given(f"a tensor in {node.origin}" if node.inputs else "one of its inputs")


def _averages(conv: Conv) -> bool:
    """Whether every result lies within the range of the input."""
    total = conv.weight.flatten(1).sum(1)
    return bool((conv.weight >= 0).all() and (total - 1).abs().max() < 1e-4 and not conv.bias.any())


def _not_given(what: str) -> InvalidInput:
    return InvalidInput(
        f"the model is quantised only in part: nothing gives the scale of {what}",
        "pass calibration data too; the scales that the model has are kept",
    )
