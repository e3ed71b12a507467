"""Fourier transforms. PyTorch reduces all of `torch.fft` to the three `_fft` operators."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from tosaic import ops
from tosaic.importers.torch.table import builds, builds_complex
from tosaic.importers.torch.values import joined, parts_of, stacked
from tosaic.ir import Node, TensorType, constant, high_precision, unsupported
from tosaic.ops.composites import fourier
from tosaic.ops.composites.fourier import Parts
from tosaic.ops.composites.values import known


def _gain(size: int, normalization: int) -> float:
    """ATen numbers them: none, by the root of the size, by the size."""
    return float(size ** (-normalization / 2))


def _along(parts: Parts, axis: int, bins: int, normalization: int, inverse: bool) -> list[Node]:
    size = parts[0].shape[axis]
    last = [ops.move_axis(x, axis, -1) for x in parts]
    spectrum = fourier.dft(last, size, bins, inverse=inverse, gain=_gain(size, normalization))
    return [ops.move_axis(y, -1, axis) for y in spectrum]


@builds_complex("_fft_r2c _fft_c2c")
def transform(
    x: Node,
    dim: Sequence[int],
    normalization: int,
    out: TensorType,
    forward: bool = True,
    **_: bool,
) -> Node:
    parts = parts_of(x)
    for axis in reversed(dim):
        parts = _along(parts, axis, out.shape[axis], normalization, not forward)
    return joined(parts)


@builds_complex("_fft_c2r")
def inverse_to_real(x: Node, dim: Sequence[int], normalization: int, last_dim_size: int) -> Node:
    parts, size = parts_of(x), last_dim_size
    for axis in dim[:-1]:
        parts = _along(parts, axis, x.shape[axis], normalization, inverse=True)
    half = [ops.narrow(ops.move_axis(y, dim[-1], -1), -1, 0, size // 2 + 1) for y in parts]
    return ops.move_axis(
        fourier.real_from_half(half, size, _gain(size, normalization)), -1, dim[-1]
    )


def _window(window: Node | None, win_length: int | None, n_fft: int) -> Tensor:
    """Centred in the frame."""
    if window is not None and len(parts_of(window)) > 1:
        raise unsupported("this window is complex", "multiply the frames by it, and use torch.fft")
    values = torch.ones(win_length or n_fft) if window is None else known(window, "window")
    before = (n_fft - len(values)) // 2
    return F.pad(values, (before, n_fft - len(values) - before))


@builds("stft")
@builds_complex("stft")
def stft(
    x: Node,
    n_fft: int,
    hop_length: int | None,
    win_length: int | None,
    window: Node | None,
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
    out: TensorType,
) -> Node:
    taper = _window(window, win_length, n_fft)
    signals = [ops.with_rank(y, 2) for y in parts_of(x)]
    bins, gain = out.shape[x.rank - 1], _gain(n_fft, normalized)
    spectra = fourier.stft(signals, taper, hop_length or n_fft // 4, bins, gain)
    parts = [ops.move_axis(y, 1, 2) for y in spectra]
    return joined(parts) if len(out.shape) == x.rank + 1 else stacked(joined(parts))


@builds_complex("istft")
def istft(
    x: Node,
    n_fft: int,
    hop_length: int | None,
    win_length: int | None,
    window: Node | None,
    center: bool,
    normalized: bool,
    return_complex: bool,
    out: TensorType,
    **_: object,
) -> Node:
    taper, hop = _window(window, win_length, n_fft), hop_length or n_fft // 4
    spectra = [ops.move_axis(ops.with_rank(y, 3), 1, 2) for y in parts_of(x)]
    gain = 1 / (math.sqrt(n_fft) if normalized else n_fft)
    if return_complex:
        signals = fourier.dft(spectra, n_fft, n_fft, inverse=True, gain=gain)
    else:
        half = [ops.narrow(y, 2, 0, n_fft // 2 + 1) for y in spectra]
        signals = [fourier.real_from_half(half, n_fft, gain)]
    # Each frame's samples are divided by the windows' total power there before they are added.
    count, start = x.shape[-1], n_fft // 2 * center
    places = hop * torch.arange(count)[:, None] + torch.arange(n_fft)
    power = torch.bincount(places.flatten(), taper.double().square().repeat(count))
    used = (places >= start) & (places < start + out.shape[-1])
    weights = constant((taper / power[places]).where(used, 0).nan_to_num(0, 0, 0))
    with high_precision():
        sums = [fourier.overlap_add(ops.mul(y, weights), hop) for y in signals]
    results = [ops.pad(y, 1, -start, start + out.shape[-1] - y.shape[1]) for y in sums]
    return joined(results) if return_complex else results[0]
