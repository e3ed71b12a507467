"""Image files, and how pixels become the values that a model takes."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from tosaic.cli.data.slot import Array, Slot, Source
from tosaic.errors import InvalidInput, TosaicWarning
from tosaic.ports.camera import WHITE

MAX_PIXELS = 80_000_000
FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
SUFFIXES = {suffix for suffix, kind in Image.registered_extensions().items() if kind in FORMATS}


@dataclass(frozen=True)
class Pixels:
    """What the user has said about preparing images. Each field is a flag."""

    resize: tuple[int, ...] | None = None
    """The shorter side, or the height and width. The centre is then cropped to the input's size."""
    pixel_max: float | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None

    @property
    def scale_is_stated(self) -> bool:
        return (self.pixel_max, self.mean, self.std) != (None, None, None)

    def scaled(self, values: Array, white: int, slot: Slot) -> Array:
        """Stored pixels, on the scale that the mean and the deviation are given in."""
        if feed := slot.feed:
            levels = torch.tensor(values * (WHITE / white)).round().movedim(feed.axis, -1)
            return feed.normalized(feed.swapped(levels).movedim(-1, feed.axis)).numpy()
        if not slot.dtype.is_floating_point:
            return np.round(values * ((self.pixel_max or 255) / white))
        if self.pixel_max is None and max((*(self.mean or ()), 0)) > 1:
            raise InvalidInput(
                "--mean is over 1, but pixels are read as 0 to 1",
                "add --pixel-max 255, or divide --mean and --std by 255",
            )
        return np.asarray(values, np.float64) * (self.pixel_max or 1) / white

    def normalized(self, values: Array, slot: Slot) -> Array:
        if slot.channel_axis is None or slot.feed or not (self.mean or self.std):
            return values
        channels = slot.shape[slot.channel_axis]
        mean, std = self.mean or (0.0,), self.std or (1.0,)
        if {len(mean), len(std)} - {1, channels}:
            raise InvalidInput(
                f"input {slot.name!r} has {channels} channel(s), unlike --mean or --std",
                "give one value, or one for each channel",
            )
        along_channels = (-1, 1, 1) if slot.channel_axis == -3 else (-1,)
        return np.asarray(
            (values - np.reshape(mean, along_channels)) / np.reshape(std, along_channels)
        )


def image_source(path: Path, slot: Slot, pixels: Pixels) -> Source:
    if (axis := slot.channel_axis) is None:
        raise InvalidInput(
            f"{path} is an image, but input {slot.name!r} has shape {slot.shape}",
            "save the samples as arrays; an image needs an input with 1 or 3 channels",
        )
    height, width = slot.shape[-2:] if axis == -3 else slot.shape[-3:-1]

    def read() -> Iterator[Array]:
        with _opened(path) as image:
            ImageOps.exif_transpose(image, in_place=True)
            box = _crop_box(path, image, height, width, pixels.resize)
            planes, white = _planes(path, image, slot.shape[axis])
            cropped = [
                plane.convert("F").resize((width, height), Image.Resampling.BILINEAR, box)
                for plane in planes
            ]
        yield pixels.scaled(np.stack([np.asarray(plane) for plane in cropped], axis), white, slot)

    return Source(str(path), 1, read)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = InvalidInput(f"{path} has over {MAX_PIXELS:,} pixels", "scale it down first")
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            # A camera's JPEG may carry a preview as its second frame.
            if image.format != "MPO" and getattr(image, "is_animated", False):
                raise InvalidInput(f"{path} has several frames", "save each frame as its own file")
            yield image
    except InvalidInput:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError, ValueError) as error:
        raise InvalidInput(f"cannot read {path}: {error}", "remove it or save it again") from error


def _planes(path: Path, image: Image.Image, channels: int) -> tuple[list[Image.Image], int]:
    """The image's grey or its red, green and blue, and the value of white."""
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        return [Image.fromarray(np.asarray(image, np.float32))] * channels, 65535
    if image.mode in ("I", "F"):
        raise InvalidInput(
            f"{path} has 32-bit pixels, so the value of white is unknown",
            "save it with 8 or 16 bits, or as an array",
        )
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if np.asarray(image.getchannel("A")).min() < 255:
            message = "some images are partly transparent; their alpha channel is ignored"
            warnings.warn(message, TosaicWarning, stacklevel=1)
    return list(image.convert("L" if channels == 1 else "RGB").split()), 255


def _crop_box(
    path: Path, image: Image.Image, height: int, width: int, resize: tuple[int, ...] | None
) -> tuple[float, float, float, float]:
    """The part of the image that is left after resizing it and cropping its centre."""
    size = (image.height, image.width)
    if resize is None and size != (height, width):
        raise InvalidInput(
            f"{path} is {size[0]}x{size[1]} (height by width), but the model takes "
            f"{height}x{width}",
            f"add --resize {max(height, width)} to scale and crop, "
            f"or --resize {height}x{width} to stretch",
        )
    resize = resize or size
    rows, columns = resize if len(resize) == 2 else (n * resize[0] // min(size) for n in size)
    if rows < height or columns < width:
        raise InvalidInput(
            f"--resize makes {path} {rows}x{columns}, less than the model's {height}x{width}",
            f"use --resize {max(height, width)} or more",
        )
    top, left = round((rows - height) / 2), round((columns - width) / 2)
    return (
        left * image.width / columns,
        top * image.height / rows,
        (left + width) * image.width / columns,
        (top + height) * image.height / rows,
    )
