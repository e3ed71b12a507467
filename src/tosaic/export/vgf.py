"""A VGF file, for Vulkan's ML extensions, through Arm's model converter."""

import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path

from flatbuffers.table import Table

from tosaic import tosa
from tosaic.errors import BackendError, InvalidInput
from tosaic.export.deployment import Deployment
from tosaic.extras import import_extra
from tosaic.ir import FORWARD, Graph, Node
from tosaic.program import Executable
from tosaic.targets.tools import run_tool

_FIX = "check that the temporary folder has room; if it has, report this with the .tosa file"
_VERSION, _SEQUENCE = slice(8, 11), 32
"""Where the header holds the format's version, and the offset of the table of segments."""
_SEGMENTS, _CONSTANT_BINDINGS = 0, 9
"""Fields of ModelSequenceTable and of SegmentInfo."""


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
            return _in_oldest_format(result.read_bytes())
    except OSError as error:
        raise BackendError(f"cannot use the temporary folder: {error}", _FIX) from error


def _in_oldest_format(file: bytes) -> bytes:
    """Marks a file of format 0.5 as 0.4 if it is that too. ExecuTorch 1.5 reads no newer one.

    What 0.5 adds is that a constant's number in the graph may differ from its place in the file.
    """
    if file[_VERSION] != bytes([0, 5, 0]):
        return file

    def word(position: int) -> int:
        return int.from_bytes(file[position : position + 4], "little")

    def tables(table: Table, field: int) -> Iterator[Table]:
        if offset := table.Offset(4 + 2 * field):
            for index in range(table.VectorLen(offset)):
                yield Table(file, table.Indirect(table.Vector(offset) + 4 * index))

    (start,) = struct.unpack_from("<Q", file, _SEQUENCE)
    for segment in tables(Table(file, start + word(start)), _SEGMENTS):
        for binding in tables(segment, _CONSTANT_BINDINGS):
            number, place = (x and word(binding.Pos + x) for x in map(binding.Offset, (4, 6)))
            if number != place:
                return file
    return file[: _VERSION.start] + bytes([0, 4, 3]) + file[_VERSION.stop :]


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
