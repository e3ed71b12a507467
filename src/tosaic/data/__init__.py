"""Reading a model's inputs from the files that people save them in. Internal."""

from tosaic.data.preprocessing import Preprocessing
from tosaic.data.samples import Samples
from tosaic.data.slot import Slot, slots_for

__all__ = ["Preprocessing", "Samples", "Slot", "slots_for"]
