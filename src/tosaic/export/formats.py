"""The file formats, by name."""

from collections.abc import Callable
from pathlib import Path

from tosaic.choices import choose
from tosaic.errors import InvalidInput
from tosaic.export.c_bundle import c_bundle
from tosaic.export.deployment import Deployment
from tosaic.export.tflite import tflite_file
from tosaic.export.vgf import vgf_file
from tosaic.extras import import_extra
from tosaic.files import replace_files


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
