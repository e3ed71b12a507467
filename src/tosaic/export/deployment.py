"""What every file format needs to know about a method that is one TOSA graph."""

from dataclasses import dataclass

from tosaic.errors import InvalidInput
from tosaic.ports.port import Port, State
from tosaic.program import Executable, plan_memory
from tosaic.program.memory import Arena
from tosaic.targets import Target
from tosaic.targets.ethos_u.vela.compiler import NpuProgram


@dataclass(frozen=True)
class Deployment:
    tosa: bytes
    target: Target
    compiled: tuple[NpuProgram, Arena] | None
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    state: tuple[State, ...]

    @staticmethod
    def of(executable: Executable) -> "Deployment":
        if len(executable.methods) > 1:
            raise InvalidInput("this format holds one method", "compile one method")
        ((name, method),), plan = executable.methods.items(), plan_memory(executable)
        step, signature = method.only_step, method.signature
        assert step
        compiled = (step.npu, plan.arenas[name]) if step.npu and plan else None
        ports = signature.inputs, signature.outputs
        return Deployment(step.tosa, executable.target, compiled, *ports, executable.state)

    @property
    def graph_inputs(self) -> tuple[Port | State, ...]:
        return self.inputs + self.state

    @property
    def graph_outputs(self) -> tuple[Port | State, ...]:
        return self.outputs + self.state

    @property
    def npu(self) -> NpuProgram:
        return self._required[0]

    @property
    def arena(self) -> Arena:
        return self._required[1]

    @property
    def _required(self) -> tuple[NpuProgram, Arena]:
        if self.compiled is None:
            raise InvalidInput(
                f"this format holds an NPU's commands, and the program is for {self.target}",
                'compile for an Ethos-U target, such as "ethos-u55-128"',
            )
        return self.compiled
