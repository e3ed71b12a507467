"""The file formats, by name."""

from collections.abc import Callable
from pathlib import Path

from tosaic.backends.c_bundle import c_bundle
from tosaic.backends.deployment import Deployment, import_extra
from tosaic.backends.tflite import tflite_file
from tosaic.backends.vgf import vgf_file
from tosaic.errors import InvalidInput
from tosaic.program.files import replace_files
from tosaic.targets.target import choose


def _pte_file(deployment: Deployment, *, float_ports: bool) -> bytes:
    import_extra("executorch.exir", "executorch")
    from tosaic.backends.pte import pte_file

    return pte_file(deployment, float_ports=float_ports)


_SINGLE_FILES: dict[str, Callable[[Deployment], bytes]] = {
    "pte": lambda deployment: _pte_file(deployment, float_ports=True),
    "pte-quantized": lambda deployment: _pte_file(deployment, float_ports=False),
    "tflite": tflite_file,
    "vgf": vgf_file,
    "tosa": lambda deployment: deployment.tosa,
}
FORMATS = ("c", *_SINGLE_FILES)


def export(deployment: Deployment, path: Path, format: str | None) -> list[Path]:
    suffix = path.suffix.lower().removeprefix(".")
    suffix = "c" if suffix == "h" else suffix
    if format is None and suffix not in FORMATS:
        raise InvalidInput(
            f"the name {path.name!r} does not say which format to write",
            f"end it in .c, .pte, .tflite, .vgf or .tosa, or give a format: {', '.join(FORMATS)}",
        )
    format = choose("format", format or suffix, FORMATS)
    if format != "c":
        folder, files = path.parent, {path.name: _SINGLE_FILES[format](deployment)}
    elif suffix == "c":
        folder, files = path.parent, c_bundle(deployment, path.stem)
    else:
        folder, files = path, c_bundle(deployment, path.resolve().name)
    replace_files(folder, files)
    return [folder / name for name in files]
