"""NumPy's .npy and .npz files, read an item at a time and never unpickled."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
import torch
from numpy.lib import format as npy

from tosaic.cli.data.images import Pixels
from tosaic.cli.data.slot import Array, Slot, Source
from tosaic.errors import InvalidInput

SUFFIXES = {".npy", ".npz"}
MAX_FORTRAN_BYTES = 2**31
"""Items are interleaved in Fortran order, so such an array has to be read whole."""

# What NumPy's header parser and zipfile raise for a damaged, encrypted or foreign file.
_DAMAGE = (EOFError, RuntimeError, SyntaxError, TokenError, ValueError, zipfile.error, zlib.error)


@dataclass(frozen=True)
class Stored:
    """An array in a file of its own, or a member of an archive."""

    path: Path
    key: str | None = None

    def __str__(self) -> str:
        return str(self.path) if self.key is None else f"{self.key!r} in {self.path}"

    @contextmanager
    def opened(self) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype[Any]]]:
        """The stream at its first value, the shape, whether it is in Fortran order, the type."""
        with _reading(self), self._stream() as stream:
            if npy.read_magic(stream) == (1, 0):
                shape, fortran, dtype = npy.read_array_header_1_0(stream)
            else:
                shape, fortran, dtype = npy.read_array_header_2_0(stream)
            yield stream, shape, fortran, dtype

    def header(self) -> tuple[tuple[int, ...], np.dtype[Any]]:
        with self.opened() as (_, shape, _, dtype):
            return shape, dtype

    def items(self, item_shape: tuple[int, ...]) -> Iterator[Array]:
        with self.opened() as (stream, shape, fortran, dtype):
            if not fortran:
                for _ in range(math.prod(shape) // math.prod(item_shape)):
                    yield _next_values(stream, item_shape, dtype)
            elif math.prod(shape) * dtype.itemsize <= MAX_FORTRAN_BYTES:
                yield from _next_values(stream, shape[::-1], dtype).T.reshape(-1, *item_shape)
            else:
                raise InvalidInput(
                    f"{self} is in Fortran order and over {MAX_FORTRAN_BYTES >> 30} GiB",
                    "save np.ascontiguousarray(samples), which is read a sample at a time",
                )

    @contextmanager
    def _stream(self) -> Iterator[IO[bytes]]:
        if self.key is None:
            with self.path.open("rb") as stream:
                yield stream
        else:
            with zipfile.ZipFile(self.path) as archive, archive.open(f"{self.key}.npy") as stream:
                yield stream


def array_sources(path: Path, slots: Sequence[Slot], pixels: Pixels) -> list[Source]:
    """What the file holds for each of `slots`."""
    stored = _members(path, slots) if path.suffix.lower() == ".npz" else [Stored(path)]
    return [_source(array, slot, pixels) for array, slot in zip(stored, slots, strict=True)]


def _members(path: Path, slots: Sequence[Slot]) -> list[Stored]:
    """The archive's array for each input: by name, by position, or as the only one that fits."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    names = [slot.name for slot in slots]
    positions = [f"arr_{index}" for index in range(len(slots))]
    if set(names) <= set(keys):
        return [Stored(path, name) for name in names]
    if set(positions) == set(keys):
        return [Stored(path, position) for position in positions]
    if len(slots) == 1:
        arrays = [Stored(path, key) for key in keys]
        fitting = [
            array for array in arrays if _axis_order(array.header()[0], slots[0]) is not None
        ]
        if len(fitting or arrays) == 1:
            return fitting or arrays
    raise InvalidInput(
        f"{path} holds {keys}, and it is not clear which are the model's inputs, {names}",
        f"name them: np.savez(file, {', '.join(f'{name}=...' for name in names)})",
    )


def _source(array: Stored, slot: Slot, pixels: Pixels) -> Source:
    shape, dtype = array.header()
    if dtype.kind not in "biuf":
        what = "pickled objects, which are never loaded" if dtype.hasobject else f"{dtype} values"
        raise InvalidInput(f"{array} holds {what}", "save real numbers, as np.stack(samples)")
    if (order := _axis_order(shape, slot)) is None:
        raise InvalidInput(
            f"{array} has shape {shape}, but input {slot.name!r} has shape {slot.shape}",
            "save one sample of that shape, or several stacked along the first axis",
        )
    is_pixels = dtype.kind == "u" and dtype.itemsize <= 2 and slot.channel_axis is not None
    white = np.iinfo(dtype).max if is_pixels and slot.dtype.is_floating_point else None
    if white and not (pixels.scale_is_stated or slot.feed):
        raise InvalidInput(
            f"{array} holds {dtype.name}, and it is not clear whether input {slot.name!r} "
            f"takes 0 to {white} or 0 to 1",
            f"add --pixel-max {white} or --pixel-max 1, and --mean and --std if it needs them",
        )

    def read() -> Iterator[Array]:
        for stored in array.items(tuple(slot.item_shape[axis] for axis in order)):
            item = stored.transpose(np.argsort(order))
            if slot.feed and dtype.name in ("uint8", "int8"):  # Frames, in the sensor's order.
                yield slot.feed.normalized(torch.tensor(item).int() - np.iinfo(dtype).min).numpy()
            else:
                yield pixels.scaled(item, white, slot) if white else item

    return Source(str(array), math.prod(shape) // math.prod(slot.item_shape), read)


def _axis_order(shape: tuple[int, ...], slot: Slot) -> tuple[int, ...] | None:
    """The order of an item's axes in an array of `shape`. The model's own order wins a tie."""
    axes = tuple(range(len(slot.item_shape)))
    moved = axes[-1:] + axes[:-1] if slot.channel_axis == -1 else axes[1:] + axes[:1]
    stored = _without_ones(shape)
    for order in [axes, moved] if len(axes) >= 3 else [axes]:
        item = [slot.item_shape[axis] for axis in order]
        one, batch = _without_ones(item), _without_ones([slot.batch, *item])
        if one in (stored, stored[1:]) or batch == stored[1:]:
            return order
    return None


def _without_ones(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _next_values(stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    wanted = math.prod(shape) * dtype.itemsize
    if len(data := stream.read(wanted)) < wanted:
        raise EOFError("it is cut short")
    return np.frombuffer(data, dtype).reshape(shape)


@contextmanager
def _reading(origin: Stored | Path) -> Iterator[None]:
    try:
        yield
    except InvalidInput:
        raise
    except (OSError, *_DAMAGE) as error:
        raise InvalidInput(
            f"cannot read {origin}: {error}", "give a readable file from np.save or np.savez"
        ) from error
