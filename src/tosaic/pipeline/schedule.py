"""From a typed graph to TOSA and, for an NPU, to the command stream that best meets the goals."""

from collections.abc import Iterator
from dataclasses import dataclass

from tosaic.backends.vela import NpuLayer, NpuProgram, compile_for_npu
from tosaic.ir import Graph, Origin
from tosaic.ops import Lowering
from tosaic.passes import lower
from tosaic.pipeline.options import Options
from tosaic.targets import EthosU
from tosaic.tosa import Clamp, Rescale, Table, serialize


@dataclass(frozen=True)
class Built:
    graph: Graph
    tosa: bytes
    npu: NpuProgram | None

    def costs(self) -> Iterator[tuple[Origin, NpuLayer]]:
        """An operation on a tensor that Vela made up counts towards the next named one."""
        origin = self.graph.outputs[-1].origin
        for layer in reversed(self.npu.layers if self.npu else ()):
            node = None if layer.node is None else self.graph.nodes[layer.node]
            # A fused operation bears the name of its activation, but the work is its source's.
            while node and isinstance(node.op, Clamp | Table | Rescale) and node.inputs[0].inputs:
                if len(self.graph.readers[node.inputs[0]]) > 1:
                    break
                node = node.inputs[0]
            origin = node.origin if node else origin
            yield origin, layer


def build(graph: Graph, options: Options) -> Built:
    target = options.target
    lowered = lower(graph, Lowering(target))
    tosa = serialize(lowered)
    if not isinstance(target, EthosU):
        return Built(lowered, tosa, None)
    return Built(
        lowered, tosa, compile_for_npu(tosa, target, optimize=options.optimize, sram=options.sram)
    )
