"""From an .onnx file to the semantic graph. It needs the `onnx` extra."""

from tosaic.importers.onnx.importer import import_file

__all__ = ["import_file"]
