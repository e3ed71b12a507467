"""A file or a folder as a stream of a model's inputs."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import torch

from tosaic.cli.data import arrays, images
from tosaic.cli.data.images import Pixels
from tosaic.cli.data.slot import Slot, Source
from tosaic.errors import InvalidInput

MAX_SAMPLES = 1_000_000
_SUFFIXES = arrays.SUFFIXES | images.SUFFIXES


class Samples:
    """One tuple of tensors for each call of the model, read afresh on every pass."""

    def __init__(self, path: Path, slots: Sequence[Slot], pixels: Pixels) -> None:
        if pixels != Pixels() and all(slot.channel_axis is None for slot in slots):
            raise InvalidInput(
                "--resize, --pixel-max, --mean and --std prepare images, but no input is one",
                "leave them out, and save the samples as the model takes them",
            )
        self._slots, self._pixels = slots, pixels
        self._files = [self._sources(file) for file in _data_files(path)]

        items = sum(sources[0].count for sources in self._files)
        self._length, left_over = divmod(items, slots[0].batch)
        if items < 1:
            raise InvalidInput(f"{path} holds no samples", "give .npy, .npz or image files")
        if left_over:
            raise InvalidInput(
                f"{path} holds {items} items, but the model takes batches of {slots[0].batch}",
                f"give a multiple of {slots[0].batch}, or export the model with a batch of 1",
            )
        if self._length > MAX_SAMPLES:
            raise InvalidInput(f"{path} holds over {MAX_SAMPLES:,} samples", "give fewer")

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[tuple[torch.Tensor, ...]]:
        return zip(*map(self._batches, self._slots, zip(*self._files, strict=True)), strict=True)

    @property
    def origins(self) -> list[str]:
        """Where each sample starts: its file, with its position if the file holds several."""
        return [
            first.origin if first.count <= self._slots[0].batch else f"{first.origin}[{index}]"
            for first, *_ in self._files
            for index in range(first.count)
        ][:: self._slots[0].batch]

    def _sources(self, file: Path) -> list[Source]:
        suffix, slots = file.suffix.lower(), self._slots
        if len(slots) != 1 and suffix != ".npz":
            raise InvalidInput(
                f"{file} holds one input, but the model takes {len(slots)}",
                f"use np.savez(file, {', '.join(f'{slot.name}=...' for slot in slots)})",
            )
        if suffix in images.SUFFIXES:
            return [images.image_source(file, slots[0], self._pixels)]

        sources = arrays.array_sources(file, slots, self._pixels)
        calls = {s.name: source.count / s.batch for s, source in zip(slots, sources, strict=True)}
        if len(set(calls.values())) > 1:
            counts = ", ".join(f"{count:g} of {name!r}" for name, count in calls.items())
            raise InvalidInput(f"{file} holds {counts}", "save as many samples of each input")
        return sources

    def _batches(self, slot: Slot, sources: Sequence[Source]) -> Iterator[torch.Tensor]:
        items = (
            slot.tensor(self._pixels.normalized(item, slot), source.origin)
            for source in sources
            for item in source.read()
        )
        while batch := list(islice(items, slot.batch)):
            yield torch.stack(batch).reshape(slot.shape)


def _data_files(path: Path) -> list[Path]:
    """The data files in a folder and below it, with frame2 before frame10."""
    if not path.exists():
        raise InvalidInput(f"{path} does not exist", "check the path")
    if not path.is_dir():
        if path.suffix.lower() not in _SUFFIXES:
            raise InvalidInput(
                f"{path} is not a .npy, .npz or image file", "save the samples with np.save"
            )
        return [path]

    files = []
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        files += [Path(folder, name) for name in names if not name.startswith(".")]
        if len(files) > MAX_SAMPLES:
            raise InvalidInput(f"{path} holds over {MAX_SAMPLES:,} files", "give fewer")
    return sorted((file for file in files if file.suffix.lower() in _SUFFIXES), key=_natural)


def _natural(file: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.as_posix())
