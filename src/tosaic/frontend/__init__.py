"""From PyTorch to the semantic graph. Nothing else reads `torch.export`'s graphs."""

from tosaic.frontend import aten  # noqa: F401 - fills the table
from tosaic.frontend.aten.quantized import rounds_to_16_bits
from tosaic.frontend.importer import Imported, Tensorlike, import_graph, import_program
from tosaic.frontend.refusals import Refused
from tosaic.frontend.table import register_decomposition
from tosaic.frontend.tracing import load_exported, trace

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
