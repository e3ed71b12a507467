"""From PyTorch to the semantic graph. Nothing else reads `torch.export`'s graphs."""

from tosaic.importers.torch import aten  # noqa: F401 - fills the table
from tosaic.importers.torch.aten.quantized import rounds_to_16_bits
from tosaic.importers.torch.importer import Imported, Tensorlike, import_graph, import_program
from tosaic.importers.torch.refusals import Refused
from tosaic.importers.torch.table import register_decomposition
from tosaic.importers.torch.tracing import load_exported, trace

__all__ = [
    "Imported",
    "Refused",
    "Tensorlike",
    "import_graph",
    "import_program",
    "load_exported",
    "register_decomposition",
    "rounds_to_16_bits",
    "trace",
]
