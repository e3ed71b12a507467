"""A model of Ethos-U's cycles, fitted to Vela's estimates. It only has to rank lowerings."""

from tosaic.targets import Target

FULL_DEPTH = 16
"""Layers with at least this many channels on both sides keep the multipliers busy."""
RESHAPE_PENALTY = 1.15
"""A reshape ends a cascade and forces the plain memory format, so it must earn its place."""


def convolution(
    target: Target, height: int, width: int, kernel: tuple[int, ...], bits: int
) -> float:
    """Cycles for a result of height × width, with kernel[O, H, W, I]."""
    outputs, rows, taps, inputs = kernel
    return float(height * width * _up(outputs, 8) * _up(rows * taps, 4) * _up(inputs, 8))


def _up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
