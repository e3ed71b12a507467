"""A VGF file, for Vulkan's ML extensions, through Arm's model converter."""

import subprocess
import tempfile
from pathlib import Path

from tosaic import tosa
from tosaic.backends.deployment import Deployment, import_extra
from tosaic.errors import BackendError, InvalidInput
from tosaic.ir import Graph, Node

TIME_LIMIT_SECONDS = 1800


def vgf_file(deployment: Deployment) -> bytes:
    if deployment.target.name != "vgf":
        cause = f"a VGF file cannot hold a program for {deployment.target}"
        raise InvalidInput(cause, 'compile with target="vgf"')
    # The package's own command starts this binary as a child, which a time limit would not end.
    package = import_extra("model_converter", "vgf")
    converter = Path(package.__path__[0], "binaries", "bin", "model-converter")
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "model.tosa"), Path(folder, "model.vgf")
        source.write_bytes(tosa.serialize(_separate_outputs(tosa.deserialize(deployment.tosa))))
        try:
            subprocess.run(
                [converter, "--input", source, "--output", result],
                capture_output=True,
                timeout=TIME_LIMIT_SECONDS,
                check=True,
            )
            return result.read_bytes()
        except (OSError, subprocess.SubprocessError) as error:
            log = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip()
            raise BackendError(
                f"Arm's model converter failed: {log[:500] or error}",
                "install the vgf extra again; if it still fails, report this with the .tosa file",
            ) from error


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
