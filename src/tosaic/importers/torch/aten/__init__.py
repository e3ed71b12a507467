"""The table's entries, by family. Importing a module here enters its operators."""

from tosaic.importers.torch.aten import (
    activations,
    arithmetic,
    complex,
    fourier,
    functions,
    indexing,
    layers,
    movement,
    ordering,
    products,
    quantized,
    recurrent,
    reductions,
    resampling,
    sampling,
)

__all__ = [
    "activations",
    "arithmetic",
    "complex",
    "fourier",
    "functions",
    "indexing",
    "layers",
    "movement",
    "ordering",
    "products",
    "quantized",
    "recurrent",
    "reductions",
    "resampling",
    "sampling",
]
