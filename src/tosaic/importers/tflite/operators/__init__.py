"""TFLite's operators, by family. Importing a module enters its builders in the table."""

from tosaic.importers.tflite.operators import arithmetic, layers, movement, recurrent
from tosaic.importers.tflite.operators.table import TABLE, fused

__all__ = ["TABLE", "arithmetic", "fused", "layers", "movement", "recurrent"]
