"""TOSA's integer scaling: a real factor as a multiplier and a right shift."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

MIN_SHIFT, MAX_SHIFT = 2, 62


def split_scale(scales: ArrayLike, bits: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Multipliers of `bits` signed bits, and shifts, with scale ≈ multiplier / 2**shift."""
    scales = np.atleast_1d(np.asarray(scales, dtype=np.float64))
    shifts = np.clip(bits - 1 - np.frexp(scales)[1], MIN_SHIFT, MAX_SHIFT)
    multipliers = np.minimum(np.rint(np.ldexp(scales, shifts)), 2 ** (bits - 1) - 1)
    return tuple(multipliers.astype(np.int64).tolist()), tuple(shifts.tolist())


def apply_scale(value: Tensor, multiplier: Tensor, shift: Tensor, double_round: bool) -> Tensor:
    """`apply_scale_32` and `apply_scale_16` of the specification, on int64 tensors."""
    product = value * multiplier
    product += torch.ones_like(shift) << (shift - 1)
    if double_round:
        product += torch.where(value >= 0, 1 << 30, -(1 << 30)) * (shift > 31)
    product >>= shift
    return product
