"""Writes the module as text after each stage, for whoever wants to see what a stage did."""

import os
from pathlib import Path

from tosaic.files import replace_files
from tosaic.ir import Module, module_text


class Dump:
    """Each file is written at once, so that a compile which fails leaves those before it."""

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        self._folder, self._count = folder, 0

    def __call__(self, stage: str, module: Module) -> Module:
        self._count += 1
        if self._folder is not None:
            text = module_text(module).encode()
            replace_files(Path(self._folder), {f"{self._count}-{stage}.txt": text})
        return module
