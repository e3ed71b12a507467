"""A type that the user gives a port."""

import math
from dataclasses import dataclass

from tosaic.choices import choose
from tosaic.errors import InvalidInput
from tosaic.ir import DType
from tosaic.ports.camera import dtype_name


@dataclass(frozen=True)
class PortType:
    """How the device stores an input or an output: real = (stored − zero_point) × scale.

    Args:
        dtype: "int8", "uint8" or "int16".
        scale: By default the compiler chooses it, and the zero point with it.
        zero_point: 0 by default, and always for int16.
    """

    dtype: str
    scale: float | None = None
    zero_point: int = 0

    def __post_init__(self) -> None:
        name = choose("type of port", dtype_name(self.dtype), ["int8", "uint8", "int16"])
        dtype, scale, zero_point = DType[name.upper()], self.scale, self.zero_point
        if scale is None and zero_point:
            raise InvalidInput("a zero point needs a scale", "give both, or neither")
        if scale is not None and (isinstance(scale, str) or not 0 < scale < math.inf):
            raise InvalidInput(f"a port's scale cannot be {scale!r}", "give a number above 0")
        if zero_point not in ([0] if name == "int16" else range(dtype.min, dtype.max + 1)):
            fix = "give 0 for int16, and otherwise a whole number that the type can hold"
            raise InvalidInput(f"{zero_point} cannot be a zero point of {name}", fix)
        vars(self).update(dtype=name, scale=scale and float(scale), zero_point=int(zero_point))
