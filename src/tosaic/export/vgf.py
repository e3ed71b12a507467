"""A VGF file, for Vulkan's ML extensions, through Arm's model converter."""

import tempfile
from pathlib import Path

from tosaic import tosa
from tosaic.errors import BackendError, InvalidInput
from tosaic.export.deployment import Deployment
from tosaic.extras import import_extra
from tosaic.ir import FORWARD, Graph, Node
from tosaic.program import Executable
from tosaic.targets.tools import run_tool

_FIX = "check that the temporary folder has room; if it has, report this with the .tosa file"


def vgf_files(executable: Executable) -> dict[str, bytes]:
    """What a saved folder holds for the `vgf` target: a file for each method that is whole."""
    alone = list(executable.methods) == [FORWARD]
    return {
        "model.vgf" if alone else f"{name}.model.vgf": _converted(method.only_step.tosa)
        for name, method in executable.methods.items()
        if executable.target.name == "vgf" and method.only_step
    }


def vgf_file(deployment: Deployment) -> bytes:
    if deployment.target.name != "vgf":
        cause = f"a VGF file cannot hold a program for {deployment.target}"
        raise InvalidInput(cause, 'compile with target="vgf"')
    return _converted(deployment.step.tosa)


def _converted(data: bytes) -> bytes:
    # The package's own command starts this binary as a child, which a time limit would not end.
    package = import_extra("model_converter", "vgf")
    converter = Path(package.__path__[0], "binaries", "bin", "model-converter")
    separated = tosa.serialize(_separate_outputs(tosa.deserialize(data)))
    try:
        with tempfile.TemporaryDirectory(prefix="tosaic-") as folder:
            source, result = Path(folder, "model.tosa"), Path(folder, "model.vgf")
            source.write_bytes(separated)
            run_tool("Arm's model converter", [converter, "-i", source, "-o", result], b"", _FIX)
            return result.read_bytes()
    except OSError as error:
        raise BackendError(f"cannot use the temporary folder: {error}", _FIX) from error


def _separate_outputs(graph: Graph) -> Graph:
    """Copies each output that could be an earlier one in disguise.

    The converter folds IDENTITY and other operators that change nothing. If two outputs are then
    one value, Arm's emulation layer writes only the last. It does not fold a slice of a tile.
    """

    def copy(x: Node) -> Node:
        twice = tosa.Tile((2,))(tosa.Reshape((x.size,))(x))
        return tosa.Reshape(x.shape)(tosa.Slice((0,), (x.size,))(twice))

    types = [y.type for y in graph.outputs]
    outputs = (copy(y) if y.type in types[:i] else y for i, y in enumerate(graph.outputs))
    return Graph(graph.inputs, tuple(outputs))
