"""TOSA's integer scaling: a real factor as a multiplier and a right shift."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

MIN_SHIFT, MAX_SHIFT = 2, 62
Integers = NDArray[np.int64]


def split_scale(scales: ArrayLike, bits: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Multipliers of `bits` signed bits, and shifts, with scale ≈ multiplier / 2**shift."""
    scales = np.atleast_1d(np.asarray(scales, dtype=np.float64))
    shifts = np.clip(bits - 1 - np.frexp(scales)[1], MIN_SHIFT, MAX_SHIFT)
    multipliers = np.minimum(np.rint(np.ldexp(scales, shifts)), 2 ** (bits - 1) - 1)
    return tuple(multipliers.astype(np.int64).tolist()), tuple(shifts.tolist())


def apply_scale(value: Integers, multiplier: Integers, shift: Integers, double: bool) -> Integers:
    """`apply_scale_32` and `apply_scale_16` of the specification, rounding once or twice."""
    product = value * multiplier
    product += 1 << shift - 1
    if double and shift.max() > 31:
        product += (value >> 63 | 1) * ((shift > 31) << 30)
    product >>= shift
    return product
