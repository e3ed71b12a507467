"""How large a model may be. Past these, a compile would only run out of time or memory."""

import math
from collections.abc import Sequence

from tosaic.ir import unsupported

OPERATORS = 100_000
"""Calls in the exported graph."""
TENSOR_BYTES = 2**31 - 1
"""One tensor as float32. It is the most that TOSA can address."""
WORKING_ELEMENTS = 2**26
"""A table that a rewrite needs: positions to gather, a matrix, or every pair in a sort."""


def check_operators(count: int) -> None:
    if count > OPERATORS:
        raise unsupported(
            f"it has more than {OPERATORS:,} operators, which is the limit",
            "compile one pass of its longest loop, and repeat that on the device",
        )


def check_tensor(shape: Sequence[int]) -> None:
    if (size := 4 * math.prod(shape)) > TENSOR_BYTES:
        raise unsupported(
            f"a tensor of shape {list(shape)} takes {size:,} bytes, and the limit is "
            f"{TENSOR_BYTES:,}",
            "use a smaller input or batch",
        )


def check_working(elements: int) -> None:
    if elements > WORKING_ELEMENTS:
        raise unsupported(
            f"rewriting this takes a table of {elements:,} elements, and the limit is "
            f"{WORKING_ELEMENTS:,}",
            "apply it to a smaller tensor, or outside the model",
        )
