"""The CPU beside the NPU. A typed graph becomes loop nests, which run in NumPy and print as C."""

from tosaic.targets.cpu.kernels import Routine
from tosaic.targets.cpu.lowering import has_kernel, lower, stored_type
from tosaic.targets.cpu.source import CSource, c_source, c_templates
from tosaic.targets.cpu.tables import is_table, quantise_tables

__all__ = [
    "CSource",
    "Routine",
    "c_source",
    "c_templates",
    "has_kernel",
    "is_table",
    "lower",
    "quantise_tables",
    "stored_type",
]
