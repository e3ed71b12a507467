"""Command streams: what they compute, whether their waits suffice, and how long they take."""

from tosaic.targets.ethos_u.stream.emulator import Emulator, emulate
from tosaic.targets.ethos_u.stream.errors import InvalidStream, NotModelled
from tosaic.targets.ethos_u.stream.hazards import Hazard, find_hazards
from tosaic.targets.ethos_u.stream.linker import link

__all__ = ["Emulator", "Hazard", "InvalidStream", "NotModelled", "emulate", "find_hazards", "link"]
