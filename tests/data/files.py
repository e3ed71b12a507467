"""Writing data files, and reading them back as samples."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from tosaic.data import Preprocessing, Samples, Slot

IMAGE = Slot("x", (1, 3, 6, 8), torch.float32)


def takes(*shape, dtype=torch.float32):
    return [Slot("x", shape, dtype)]


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        if isinstance(content, bytes):
            file.write(content)
        elif isinstance(content, str):
            file.write(content.encode())
        elif isinstance(content, list):
            for part in content:
                np.savez(file, **part) if isinstance(part, dict) else np.save(file, part)
        elif isinstance(content, dict):
            np.savez_compressed(file, **content)
        elif isinstance(content, Image.Image):
            content.save(file, exif=content.getexif())
        else:
            np.save(file, content)
    return path


def read(path, slots=(IMAGE,), **flags):
    """Each input's samples, stacked."""
    stream = Samples(Path(path), slots, Preprocessing(**flags))
    rows = [row for row in stream if row is not None]
    assert (len(rows), len(list(stream))) == (len(stream.origins), len(stream))
    for row in rows:
        assert [(x.shape, x.dtype) for x in row] == [(slot.shape, slot.dtype) for slot in slots]
    return [torch.stack(column).numpy() for column in zip(*rows, strict=True)]


def assert_holds(actual, expected, atol=1e-6):
    np.testing.assert_allclose(actual.ravel(), np.ravel(expected), rtol=0, atol=atol)
