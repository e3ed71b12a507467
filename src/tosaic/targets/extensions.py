"""Whether a graph needs more than TOSA's integer profile. EXT-INT16 is all that tosaic uses."""

from collections.abc import Iterable, Iterator

from tosaic import tosa
from tosaic.ir import DType, Graph, Node

_NARROW_IN_THE_PROFILE = tosa.Table | tosa.Clamp | tosa.MaxPool2d | tosa.ArgMax | tosa.Resize
"""These take only int8 there. Products of int16 give themselves away by their 48-bit sums."""
_MODULES_NAMED = 3


def extension_notes(graphs: Iterable[Graph]) -> Iterator[str]:
    nodes = (node for graph in graphs for node in graph.nodes if _needs_int16(node))
    if modules := list(dict.fromkeys(node.origin.module or "the model" for node in nodes)):
        named = ", ".join(modules[:_MODULES_NAMED]) + " and others" * (
            len(modules) > _MODULES_NAMED
        )
        yield f"What runs this graph must support TOSA's EXT-INT16, for {named}."


def _needs_int16(node: Node) -> bool:
    types = [x.dtype for x in node.inputs]
    wide = isinstance(node.op, _NARROW_IN_THE_PROFILE) and types[0] is DType.INT16
    return wide or DType.INT48 in types
