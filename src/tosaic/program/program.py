"""A compiled model."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from tosaic.export.deployment import Deployment
from tosaic.export.formats import export
from tosaic.export.vgf import vgf_file
from tosaic.ir import Graph
from tosaic.ports.port import Port
from tosaic.program import manifest
from tosaic.program.folder import SavedFolder, write_folder
from tosaic.program.signature import Signature
from tosaic.report import Report
from tosaic.targets import Target
from tosaic.targets.ethos_u.vela.compiler import NpuProgram
from tosaic.tosa import deserialize, simulate


class Program:
    """What `tosaic.compile` and `tosaic.load` return.

    Only the members that docs/api.md lists are public.
    """

    def __init__(
        self,
        tosa: bytes,
        signature: Signature,
        target: Target,
        report: Report,
        npu: NpuProgram | None = None,
        recipe: str | None = None,
    ) -> None:
        self.tosa, self.signature, self.target = tosa, signature, target
        self.report, self.npu, self.recipe = report, npu, recipe
        self._state: list[Tensor]
        self.reset()

    @property
    def inputs(self) -> tuple[Port, ...]:
        return self.signature.inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        return self.signature.outputs

    def run(self, /, *inputs: Any, **named: Any) -> Any:
        """Simulates one call, with tensors in and out as the model has them.

        For integers this is bit-exact with the TOSA graph. A buffer that the model mutates keeps
        its value for the next call.
        """
        results = simulate(self._graph, [*self.signature.encode(inputs, named), *self._state])
        self._state = results[len(self.outputs) :]
        return self.signature.decode(results[: len(self.outputs)])

    def reset(self) -> None:
        """Gives every buffer that the model mutates its initial value again."""
        self._state = [state.initial for state in self.signature.state]

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the program into a folder, new or not. If this fails, the folder is as it was."""
        contents, files = self._contents()
        files["report.json"] = self.report.to_json().encode()
        files["report.html"] = self.report.to_html().encode()
        entries = manifest.write_target(self.target, files)
        entries["host_ops"] = list(self.report.host_ops)
        entries |= manifest.write_signature(self.signature, files)
        write_folder(Path(folder), entries | contents, files)

    def export(self, path: str | os.PathLike[str], format: str | None = None) -> list[Path]:
        """Writes what firmware loads, and returns the files' paths.

        `format` is "c", "pte", "pte-quantized", "tflite", "vgf" or "tosa"; by default the path's
        suffix says which. A C bundle is four files beside NAME.c, or inside a folder.
        """
        return export(self.deployment, Path(path), format)

    def __repr__(self) -> str:
        def listed(ports: tuple[Port, ...]) -> str:
            return ", ".join(f"{p.name}: {p.dtype}{list(p.device_shape)}" for p in ports)

        return f"<Program for {self.target}: ({listed(self.inputs)}) -> ({listed(self.outputs)})>"

    @cached_property
    def _graph(self) -> Graph:
        """Read back from the bytes, so that what runs here is what is deployed."""
        return deserialize(self.tosa)

    @property
    def deployment(self) -> Deployment:
        state = self.signature.state
        return Deployment(self.tosa, self.target, self.npu, self.inputs, self.outputs, state)

    def _contents(self) -> tuple[dict[str, Any], manifest.Files]:
        """The manifest's entries, and the files, that hold what the target runs."""
        files = {"model.tosa": self.tosa}
        if self.recipe is not None:
            files["recipe.json"] = self.recipe.encode()
        if self.target.name == "vgf":
            files["model.vgf"] = vgf_file(self.deployment)
        return {"npu": manifest.write_npu(self.npu, files)} if self.npu else {}, files

    @classmethod
    def read(cls, saved: SavedFolder) -> "Program":
        return cls(
            saved.read("model.tosa"),
            manifest.read_signature(saved),
            manifest.read_target(saved),
            Report.from_json(saved.read("report.json")),
            manifest.read_npu(saved) if "npu" in saved.manifest else None,
            saved.read("recipe.json").decode() if "recipe.json" in saved else None,
        )
