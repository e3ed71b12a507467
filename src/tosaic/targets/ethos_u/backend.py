"""Ethos-U's answers to the shared stages."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from tosaic.ir import Graph
from tosaic.passes import Legalization
from tosaic.quantize import CostModel
from tosaic.targets.backend import Backend, Goals
from tosaic.targets.built import Built
from tosaic.targets.costs import Cost, System
from tosaic.targets.ethos_u import accounting
from tosaic.targets.ethos_u.autotuner import Autotuner
from tosaic.targets.ethos_u.costs import NpuCostModel
from tosaic.targets.ethos_u.legalize import legalization
from tosaic.targets.ethos_u.lowering import EthosULowering
from tosaic.targets.ethos_u.stream import link
from tosaic.targets.ethos_u.system import EthosU
from tosaic.targets.ethos_u.verification import NotModelled, verify


class EthosUBackend(Backend):
    target: EthosU

    @property
    def legalization(self) -> Legalization:
        return legalization(self.target)

    @property
    def cost_model(self) -> CostModel:
        return NpuCostModel(self.target)

    @property
    def system(self) -> System:
        return System(self.target.clock_hz, self.target.system_config, self.target.memory_mode)

    def costs(self, functions: Iterable[Built]) -> Iterable[Cost]:
        return accounting.costs(functions, self.target)

    def lower(self, graph: Graph) -> Graph:
        return EthosULowering(npu=self.target)(graph)

    def build(self, graph: Graph, goals: Goals) -> Built:
        return Autotuner(graph, self.target, goals).best()

    def verify(self, built: Built, inputs: Sequence[Tensor], expected: Sequence[Tensor]) -> Built:
        assert built.npu
        try:
            verify(built.graph, built.npu, self.target, inputs, expected, recompile=built.recompile)
        except NotModelled as reason:
            return replace(built, notes=(f"The command stream was not verified: {reason}.",))
        return replace(built, verified=True)

    def link(self, functions: Mapping[str, Built]) -> Mapping[str, Built]:
        if len(functions) < 2:
            return functions
        linked = link([x.npu for x in functions.values() if x.npu], self.target)
        return {n: replace(x, npu=y) for (n, x), y in zip(functions.items(), linked, strict=True)}
