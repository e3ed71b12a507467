"""What the searches among plans share. Each turns one knob: how much accuracy is worth."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tosaic.driver.options import Options
from tosaic.driver.ports import Boundary
from tosaic.errors import GoalNotMet
from tosaic.ir import Graph
from tosaic.progress import track
from tosaic.quantize import Plan, Statistics, apply
from tosaic.targets.ethos_u.autotuner import build
from tosaic.targets.ethos_u.vela.compiler import NpuProgram

_HALVINGS = 3


@dataclass(frozen=True)
class Choice:
    plan: Plan
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Trials:
    statistics: Statistics
    boundary: Boundary
    options: Options

    def typed(self, plan: Plan) -> Graph:
        return self.boundary.stored(apply(self.statistics.graph, plan.recipe).graph)

    def estimate(self, plan: Plan) -> NpuProgram | None:
        """What Vela makes of a plan at the default effort, if the target is an NPU and has room."""
        try:
            return build(self.typed(plan), replace(self.options, effort="default", flash=None)).npu
        except GoalNotMet:
            return None


def first_passing(passes: Callable[[float], bool], knobs: Sequence[int], what: str) -> float | None:
    """The first of `knobs` that passes, brought back towards the one before while it still does."""
    for i in track(range(len(knobs)), what):
        if passes(knobs[i]):
            bad, good = float(knobs[max(i - 1, 0)]), float(knobs[i])
            for _ in range(_HALVINGS):
                if abs(good - bad) > 1:
                    middle = (bad + good) / 2
                    bad, good = (bad, middle) if passes(middle) else (middle, good)
            return good
    return None
