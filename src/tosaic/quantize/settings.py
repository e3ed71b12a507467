"""What the user asks of the quantiser."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tosaic.ir import DType


@dataclass(frozen=True)
class Settings:
    precision: DType = DType.INT8
    overrides: Mapping[str, str] = field(default_factory=dict)
    """From a module's name, a pattern of names or a class name, to "int8", "int16" or "int4"."""
    effort: str = "default"
    widened: frozenset[str] = frozenset()
    """The names of tensors to keep at 16 bits, as the recipe spells them."""
