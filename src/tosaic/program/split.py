"""A compiled model in which the CPU runs some operators, between the target's parts."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from tosaic.errors import InvalidInput
from tosaic.extras import import_extra
from tosaic.files import replace_files
from tosaic.ir import Graph
from tosaic.ports.port import Port
from tosaic.program import manifest
from tosaic.program.folder import SavedFolder
from tosaic.program.program import Program
from tosaic.program.signature import Signature
from tosaic.report import Report
from tosaic.targets import Target
from tosaic.tosa import deserialize, simulate

Runner = Callable[..., Sequence[Tensor]]


@dataclass(frozen=True)
class Step:
    """The tensors that a part reads and makes, by number. The model's inputs come first."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Flow:
    steps: tuple[Step, ...]
    results: tuple[int, ...]

    def run(self, runners: Sequence[Runner], inputs: Sequence[Tensor]) -> list[Tensor]:
        values = dict(enumerate(inputs))
        for step, runner in zip(self.steps, runners, strict=True):
            values |= zip(step.outputs, runner(*(values[i] for i in step.inputs)), strict=True)
        return [values[i] for i in self.results]


@dataclass(frozen=True)
class TargetPart:
    tosa: bytes
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        results = simulate(self._graph, [port.encode(inputs[port.index]) for port in self.inputs])
        outputs = {p.index: p.decode(y) for p, y in zip(self.outputs, results, strict=True)}
        return [outputs[index] for index in range(len(outputs))]

    @cached_property
    def _graph(self) -> Graph:
        return deserialize(self.tosa)


def method_name(step: int) -> str:
    return f"step{step}"


class SplitProgram(Program):
    """`parts` has None for each step of the CPU's, which is a method of the ExecuTorch file `host`.

    `pte` is the whole for firmware, if ExecuTorch has a backend for the target.
    """

    def __init__(
        self,
        signature: Signature,
        target: Target,
        report: Report,
        flow: Flow,
        parts: Sequence[TargetPart | None],
        host: bytes,
        pte: bytes | None,
    ) -> None:
        super().__init__(b"", signature, target, report)
        self._flow, self._parts, self._host, self._pte = flow, parts, host, pte

    def run(self, /, *inputs: Any, **named: Any) -> Any:
        return self.signature.structure.build(self.run_flat(self.signature.encode(inputs, named)))

    def run_flat(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        runners = [part or partial(self._run_on_cpu, i) for i, part in enumerate(self._parts)]
        return self._flow.run(runners, inputs)

    def export(self, path: str | os.PathLike[str], format: str | None = None) -> list[Path]:
        path = Path(path)
        if (format or path.suffix[1:]).lower() != "pte":
            names = ", ".join(dict.fromkeys(self.report.host_ops))
            raise InvalidInput(
                f"only a .pte file with float ports can hold operators left to the CPU: {names}",
                "export a .pte file, or remove the obstacles that `tosaic check` lists",
            )
        if self._pte is None:
            cause = f"ExecuTorch has no backend that runs {self.target}"
            raise InvalidInput(cause, 'compile for an Ethos-U target, or for "vgf"')
        replace_files(path.parent, {path.name: self._pte})
        return [path]

    def _contents(self) -> tuple[dict[str, Any], manifest.Files]:
        files = {"host.pte": self._host} | ({"model.pte": self._pte} if self._pte else {})
        steps = [asdict(step) for step in self._flow.steps]
        for i, (step, part) in enumerate(zip(steps, self._parts, strict=True)):
            if part:
                files[f"step{i}.tosa"] = part.tosa
                step["input_ports"] = [asdict(port) for port in part.inputs]
                step["output_ports"] = [asdict(port) for port in part.outputs]
        return {"steps": steps, "results": self._flow.results}, files

    @classmethod
    def read(cls, saved: SavedFolder) -> "SplitProgram":
        steps = saved.manifest["steps"]
        parts = [
            TargetPart(
                saved.read(f"step{i}.tosa"),
                tuple(map(manifest.read_port, step["input_ports"])),
                tuple(map(manifest.read_port, step["output_ports"])),
            )
            if "input_ports" in step
            else None
            for i, step in enumerate(steps)
        ]
        turns = tuple(Step(tuple(step["inputs"]), tuple(step["outputs"])) for step in steps)
        return cls(
            manifest.read_signature(saved),
            manifest.read_target(saved),
            Report.from_json(saved.read("report.json")),
            Flow(turns, tuple(saved.manifest["results"])),
            parts,
            saved.read("host.pte"),
            saved.read("model.pte") if "model.pte" in saved else None,
        )

    def _run_on_cpu(self, step: int, *inputs: Tensor) -> Sequence[Tensor]:
        method = self._loaded.load_method(method_name(step))
        return list(method.execute([x.contiguous() for x in inputs]))

    @cached_property
    def _loaded(self) -> Any:
        runtime = import_extra("executorch.runtime", "executorch").Runtime.get()
        import_extra("executorch.kernels.quantized", "executorch")
        return runtime.load_program(self._host)
