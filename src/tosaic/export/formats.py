"""The file formats, by name."""

from collections.abc import Callable, Sequence
from pathlib import Path

from tosaic.choices import choose
from tosaic.errors import InvalidInput
from tosaic.export.c_bundle import c_bundle
from tosaic.export.deployment import Deployment
from tosaic.export.tflite import tflite_file
from tosaic.export.vgf import vgf_file
from tosaic.extras import import_extra
from tosaic.files import replace_files
from tosaic.program import Executable


def _pte_file(deployment: Deployment, *, float_ports: bool) -> bytes:
    import_extra("executorch.exir", "executorch")
    from tosaic.export.pte import pte_file

    return pte_file(deployment, float_ports=float_ports)


_SINGLE_FILES: dict[str, Callable[[Deployment], bytes]] = {
    "pte": lambda deployment: _pte_file(deployment, float_ports=True),
    "pte-quantized": lambda deployment: _pte_file(deployment, float_ports=False),
    "tflite": tflite_file,
    "vgf": vgf_file,
    "tosa": lambda deployment: deployment.tosa,
}
FORMATS = ("c", *_SINGLE_FILES)


def export(
    executable: Executable, path: Path, format: str | None, host_ops: Sequence[str]
) -> list[Path]:
    suffix = path.suffix.lower().removeprefix(".")
    suffix = "c" if suffix == "h" else suffix
    if format is None and suffix not in FORMATS:
        raise InvalidInput(
            f"the name {path.name!r} does not say which format to write",
            f"end it in .c, .pte, .tflite, .vgf or .tosa, or give a format: {', '.join(FORMATS)}",
        )
    format = choose("format", format or suffix, FORMATS)
    if not all(method.only_step for method in executable.methods.values()):
        replace_files(path.parent, {path.name: _divided_pte(executable, format, host_ops)})
        return [path]
    deployment = Deployment.of(executable)
    if format != "c":
        folder, files = path.parent, {path.name: _SINGLE_FILES[format](deployment)}
    elif suffix == "c":
        folder, files = path.parent, c_bundle(deployment, path.stem)
    else:
        folder, files = path, c_bundle(deployment, path.resolve().name)
    replace_files(folder, files)
    return [folder / name for name in files]


def _divided_pte(executable: Executable, format: str, host_ops: Sequence[str]) -> bytes:
    if format != "pte":
        names = ", ".join(dict.fromkeys(host_ops))
        raise InvalidInput(
            f"only a .pte file with float ports can hold operators left to the CPU: {names}",
            "export a .pte file, or remove the obstacles that `tosaic check` lists",
        )
    if executable.pte is None:
        cause = f"ExecuTorch has no backend that runs {executable.target}"
        raise InvalidInput(cause, 'compile for an Ethos-U target, or for "vgf"')
    return executable.pte
