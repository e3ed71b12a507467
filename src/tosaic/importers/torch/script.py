"""TorchScript, scripted or traced, through PyTorch's own converter to an exported program."""

import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from tosaic.errors import InvalidInput
from tosaic.importers.torch.tracing import hushed
from tosaic.ir import unsupported


def load_script(path: Path) -> torch.jit.ScriptModule | None:
    """None if the file is some other archive. TorchScript's loader runs no Python."""
    try:
        with zipfile.ZipFile(path) as archive:
            if not any(name.endswith("/constants.pkl") for name in archive.namelist()):
                return None
    except zipfile.BadZipFile:
        return None
    try:
        with hushed(), warnings.catch_warnings(action="ignore"):
            module: torch.jit.ScriptModule = torch.jit.load(path, "cpu")
    except (RuntimeError, ValueError) as error:
        cause = f"PyTorch {torch.__version__} cannot read {path} as TorchScript"
        raise InvalidInput(cause, "save it again, and import any custom operators first") from error
    return module


def trace_script(model: torch.jit.ScriptModule, example_inputs: Any) -> ExportedProgram:
    if example_inputs is None:
        fix = "pass example_inputs, or --input-shape on the command line"
        raise InvalidInput("TorchScript does not record the shapes of its inputs", fix)
    from torch._export.converter import TS2EPConverter  # It takes seconds to import.

    given = example_inputs if type(example_inputs) in (tuple, list) else [example_inputs]
    try:
        with hushed(), warnings.catch_warnings(action="ignore"):
            copy = torch.jit._recursive.wrap_cpp_module(model._c.__deepcopy__({})).eval()
            return TS2EPConverter(copy, tuple(x.clone() for x in given)).convert()
    except Exception as error:
        summary = next(iter(str(error).strip().splitlines()), "")
        raise unsupported(
            f"PyTorch cannot convert this TorchScript: {type(error).__name__}: {summary}",
            "check the example inputs, or compile the nn.Module that it was made from",
        ) from error
