"""Types for a model that arrives with its scales, and so needs no calibration."""

from tosaic.errors import InvalidInput
from tosaic.ir import DType, Graph, Node, Quant, TensorType, rebuild
from tosaic.ops import Conv
from tosaic.quantize.groups import Group, find_groups


def apply_given_scales(graph: Graph, state_count: int) -> Graph:
    groups = find_groups(graph, state_count)
    types: dict[Group, TensorType] = {}

    def type_of(node: Node, inputs: tuple[Node, ...]) -> TensorType:
        group = groups[node]
        if group.dtype and group.quant:
            return TensorType((), group.dtype, group.quant)
        if not graph.users[node] and node not in graph.outputs:
            return TensorType((), DType.INT8, Quant(1.0))
        if group.sources == (node,) and isinstance(node.op, Conv) and _averages(node.op):
            x = inputs[0].type  # A step within one operator, such as a resize along one axis.
            reach = max(x.dtype.max - x.zero_point, x.zero_point - x.dtype.min) * x.scale
            return TensorType((), DType.INT16, Quant(reach / DType.INT16.max))
        what = f"a tensor in {node.origin}" if node.inputs else "an input or a mutated buffer"
        raise InvalidInput(
            f"the model is quantised only in part: nothing gives the scale of {what}",
            "pass calibration data too; the scales that the model has are kept",
        )

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.value is not None:
            return node
        if node not in groups:
            like = TensorType(
                (), DType.INT8 if node.dtype is DType.BOOL else node.dtype, Quant(1.0)
            )
        else:
            like = types[groups[node]] = types.get(groups[node]) or type_of(node, inputs)
        return node.reading(inputs).typed(like.shaped(node.shape))

    return rebuild(graph, visit)


def _averages(conv: Conv) -> bool:
    """Whether every result lies within the range of the input."""
    total = conv.weight.flatten(1).sum(1)
    return bool((conv.weight >= 0).all() and (total - 1).abs().max() < 1e-4 and not conv.bias.any())
