"""How large a model may be. Past these, a compile would only run out of time or memory."""

import math
from collections.abc import Sequence

from tosaic.ir import unsupported

OPERATORS = 100_000
"""Calls in the exported graph."""
TENSOR_BYTES = 2**31 - 1
"""One tensor as float32. It is the most that TOSA can address."""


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
