"""The file formats, by name."""

from collections.abc import Callable, Sequence
from pathlib import Path

from tosaic.choices import choose
from tosaic.errors import InvalidInput
from tosaic.export.c_bundle import Extension, c_bundle
from tosaic.export.deployment import Deployment
from tosaic.export.firmware import check_loadable
from tosaic.export.tflite import tflite_file
from tosaic.export.vgf import vgf_file
from tosaic.extras import import_extra
from tosaic.files import replace_files
from tosaic.program import Executable
from tosaic.program.steps import CpuStep, DelegateStep, ExecuTorchStep
from tosaic.report import Report

_ONE_METHOD: dict[str, Callable[[Executable], bytes]] = {
    "tflite": tflite_file,
    "vgf": lambda executable: vgf_file(Deployment.of(executable)),
    "tosa": lambda executable: executable.tosa(executable.main),
}
FORMATS = ("c", "pte", "pte-quantized", "pte-linux", *_ONE_METHOD)


def export(
    executable: Executable,
    path: Path,
    format: str | None,
    report: Report,
    extensions: Sequence[Extension] = (),
) -> list[Path]:
    """Only a C bundle has `extensions`."""
    suffix = path.suffix.lower().removeprefix(".")
    suffix = "c" if suffix == "h" else suffix
    if format is None and suffix not in FORMATS:
        raise InvalidInput(
            f"the name {path.name!r} does not say which format to write",
            f"end it in .c, .pte, .tflite, .vgf or .tosa, or give a format: {', '.join(FORMATS)}",
        )
    format = choose("format", format or suffix, FORMATS)
    steps = [step for method in executable.methods.values() for step in method.steps]
    if any(isinstance(step, DelegateStep | ExecuTorchStep) for step in steps):
        file = _stored_pte(executable, format, report.host_ops)
        check_loadable(executable, format, report)
        replace_files(path.parent, {path.name: file})
        return [path]
    if format in ("vgf", "tosa") and any(isinstance(step, CpuStep) for step in steps):
        raise InvalidInput(
            f"a .{format} file cannot hold operators left to the CPU: {_listed(report.host_ops)}",
            'export another format, or compile without fallback="cpu"',
        )
    if format in _ONE_METHOD and len(executable.methods) > 1:
        raise _several_methods(executable, format)
    check_loadable(executable, format, report)
    if format != "c":
        folder, files = path.parent, {path.name: _single_file(executable, format)}
    elif suffix == "c":
        folder, files = path.parent, c_bundle(executable, path.stem, extensions)
    else:
        folder, files = path, c_bundle(executable, path.resolve().name, extensions)
    replace_files(folder, files)
    return [folder / name for name in files]


def _single_file(executable: Executable, format: str) -> bytes:
    if format in _ONE_METHOD:
        return _ONE_METHOD[format](executable)
    import_extra("executorch.exir", "executorch")
    from tosaic.export.pte import pte_file

    return pte_file(executable, float_ports=format != "pte-quantized", linux=format == "pte-linux")


def _several_methods(executable: Executable, format: str) -> InvalidInput:
    fix = "export a C bundle or a .pte file, or compile each method as a program of its own"
    if format != "tflite":
        fix = f"program.save() writes one for each method, as METHOD.model.{format}"
    names = ", ".join(executable.methods)
    return InvalidInput(f"a .{format} file holds one method, and this program has {names}", fix)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def _stored_pte(executable: Executable, format: str, host_ops: Sequence[str]) -> bytes:
    """Of a program with an operator that only ExecuTorch has a kernel for."""
    if format != "pte":
        raise InvalidInput(
            f"only a .pte file with float ports can hold these operators: {_listed(host_ops)}",
            "export a .pte file, or remove the obstacles that `tosaic check` lists",
        )
    if executable.pte is None:
        cause = f"ExecuTorch has no backend that runs {executable.target}"
        raise InvalidInput(cause, 'compile for an Ethos-U target, or for "vgf"')
    return executable.pte
