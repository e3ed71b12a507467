"""ONNX's operators, by family. Importing a module enters its builders in the table."""

from tosaic.importers.onnx.operators import (
    arithmetic,
    borrowed,
    indexing,
    layers,
    movement,
    products,
    quantized,
    recurrent,
    reductions,
    resampling,
    sequences,
)
from tosaic.importers.onnx.operators.table import UNTYPED, build, has_entry

__all__ = [
    "UNTYPED",
    "arithmetic",
    "borrowed",
    "build",
    "has_entry",
    "indexing",
    "layers",
    "movement",
    "products",
    "quantized",
    "recurrent",
    "reductions",
    "resampling",
    "sequences",
]
