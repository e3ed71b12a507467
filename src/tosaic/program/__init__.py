"""A compiled module as data: its methods and their steps, its memory plan, and its saved form."""

from tosaic.program.executable import Executable, Method
from tosaic.program.memory import MemoryPlan, plan_memory
from tosaic.program.signature import Signature
from tosaic.program.structure import Structure, describe_structure

__all__ = [
    "Executable",
    "MemoryPlan",
    "Method",
    "Signature",
    "Structure",
    "describe_structure",
    "plan_memory",
]
