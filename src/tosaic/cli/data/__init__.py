"""Reading a model's inputs from the files that people save them in."""

from tosaic.cli.data.images import Pixels
from tosaic.cli.data.samples import Samples
from tosaic.cli.data.slot import Slot

__all__ = ["Pixels", "Samples", "Slot"]
