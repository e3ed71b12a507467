"""A compiled model: its ports, how it runs on the host, and its saved form."""

from tosaic.ports.port import Port, State
from tosaic.program.loading import load
from tosaic.program.program import Program
from tosaic.program.signature import Signature
from tosaic.program.structure import Structure, describe_structure

__all__ = ["Port", "Program", "Signature", "State", "Structure", "describe_structure", "load"]
