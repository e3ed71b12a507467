"""Seeded inputs, for checks that have no data."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
from torch import Tensor

from tosaic.errors import InvalidInput
from tosaic.ports.port import Port

Noise = Callable[[Port], Tensor]
T = TypeVar("T")


def with_noise(run: Callable[[Noise], T]) -> T:
    """Whole numbers are 0 or 1 or, if the program refuses 1, as a table of one row does, all 0."""
    random = np.random.default_rng(0)
    try:
        return run(lambda port: port.test_value(random))
    except InvalidInput:
        return run(lambda port: port.test_value(random, largest=0))
