"""One function as TOSA, and what a target's own tools made of that."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tosaic.ir import Graph, Origin
from tosaic.targets.ethos_u.vela.compiler import NpuLayer, NpuProgram
from tosaic.tosa import Clamp, Rescale, Table


@dataclass(frozen=True)
class Built:
    graph: Graph
    tosa: bytes
    npu: NpuProgram | None = None
    recompile: Callable[[bytes], NpuProgram] | None = None
    """Compiles other TOSA with the options that gave `npu`."""
    verified: bool | None = None
    notes: tuple[str, ...] = ()

    def costs(self) -> Iterator[tuple[Origin, NpuLayer]]:
        """An operation on a tensor that Vela made up counts towards the next named one."""
        origin = self.graph.outputs[-1].origin
        for layer in reversed(self.npu.layers if self.npu else ()):
            node = None if layer.node is None else self.graph.nodes[layer.node]
            # A fused operation bears the name of its activation, but the work is its source's.
            while node and isinstance(node.op, Clamp | Table | Rescale) and node.inputs[0].inputs:
                if len(self.graph.users[node.inputs[0]]) > 1:
                    break
                node = node.inputs[0]
            origin = node.origin if node else origin
            yield origin, layer

    def totals(self, figure: str) -> Counter[Origin]:
        """One of `NpuLayer`'s figures, summed for each origin."""
        totals: Counter[Origin] = Counter()
        for origin, layer in self.costs():
            totals[origin] += getattr(layer, figure)
        return totals
