"""From a .tflite file to the semantic graph."""

from tosaic.importers.tflite.importer import import_file

__all__ = ["import_file"]
