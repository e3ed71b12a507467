"""One choice of types, and the later stages on it. Each runs once, and only if it is asked for."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from tosaic.driver.boundary import Boundary
from tosaic.driver.options import Options
from tosaic.driver.validation import Accuracy, Validator
from tosaic.errors import GoalNotMet
from tosaic.ir import Module
from tosaic.program import Executable, MemoryPlan, Method, plan_memory
from tosaic.program.memory import state_bytes
from tosaic.quantize import Applied, Plan, apply
from tosaic.targets.backend import Backend
from tosaic.targets.built import Built
from tosaic.tosa import serialize


@dataclass(frozen=True)
class Context:
    """What all the candidates of a compile share."""

    module: Module
    """In float, and legal for the target."""
    boundary: Boundary
    backend: Backend
    options: Options


@dataclass(frozen=True)
class Usage:
    """What a program takes, under the names of the budgets. Time is the slowest method's."""

    sram: int
    dram: int
    flash: int
    seconds: float
    cycles: int

    @staticmethod
    def of(executable: Executable, plan: MemoryPlan) -> "Usage":
        slowest = max(executable.npu_programs(), key=lambda npu: npu.cycles)
        memory = plan.sram_bytes, plan.dram_bytes, plan.constant_bytes
        return Usage(*memory, slowest.seconds, slowest.cycles)


class Candidate:
    def __init__(self, context: Context, validator: Validator, typed: Module) -> None:
        self.context, self._validator = context, validator
        self.typed = context.boundary.converted(typed)
        self.state = tuple(context.boundary.state(self.typed))
        self._built: dict[str, dict[str, Built]] = {}

    def built(self, effort: str = "default") -> dict[str, Built]:
        if effort not in self._built:
            backend, goals = self.context.backend, self.context.options.goals
            goals = replace(goals, effort=effort, state_bytes=state_bytes(self.state))
            functions = self.typed.functions.items()
            self._built[effort] = {name: backend.build(graph, goals) for name, graph in functions}
        return self._built[effort]

    @cached_property
    def lowered(self) -> Module:
        """Every lowering gives the same bits, so one that has been built already will do."""
        for built in self._built.values():
            return Module({name: x.graph for name, x in built.items()}, self.typed.state)
        return self.typed.map(self.context.backend.lower)

    @cached_property
    def accuracy(self) -> Accuracy:
        return self._validator.measure(self.lowered)

    @cached_property
    def usage(self) -> Usage | None:
        """At the default effort. None if the target has no estimates, or has no room at all."""
        if not self.context.options.target.has_estimates:
            return None
        try:
            executable = self.executable(self.context.backend.link(self.built()))
        except GoalNotMet:
            return None
        plan = plan_memory(executable)
        return Usage.of(executable, plan) if plan else None

    def executable(self, built: Mapping[str, Built] | None = None) -> Executable:
        """Without `built`, one that only the simulator can run."""
        built = built or {n: Built(f, serialize(f)) for n, f in self.lowered.functions.items()}
        signature = self.context.boundary.signature
        methods = {n: Method.whole(signature(n, x.graph), x.tosa, x.npu) for n, x in built.items()}
        return Executable(self.context.options.target, methods, self.state)


class Planned(Candidate):
    """A candidate that calibration led to."""

    def __init__(self, context: Context, validator: Validator, plan: Plan) -> None:
        self.plan = plan
        self.applied: Applied = apply(context.module, plan.recipe)
        super().__init__(context, validator, self.applied.module)
