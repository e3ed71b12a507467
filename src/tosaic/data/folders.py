"""The files in a folder and below it."""

import os
import re
import warnings
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from tosaic.errors import InvalidInput, TosaicWarning

MAX_FILES = 1_000_000


def files_in(folder: Path) -> list[Path]:
    """Those that are not hidden, with frame2 before frame10."""
    files = list(islice(_walk(folder), MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise InvalidInput(f"{folder} holds over {MAX_FILES:,} files", "give fewer")
    return sorted(files, key=_natural)


def _walk(root: Path) -> Iterator[Path]:
    """Follows links, but enters each folder once, and under its own name if it has one here."""
    waiting, seen = deque([root]), {*root.resolve().parents}
    while waiting:
        folder = waiting.popleft()
        if (real := folder.resolve()) in seen:
            continue
        seen.add(real)
        try:
            paths = sorted((p for p in folder.iterdir() if p.name[0] != "."), key=_natural)
        except OSError as error:
            _skipped(folder, error.strerror)
            continue
        for path in paths:
            if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises if access is denied)
                if not path.suffix and not os.path.exists(path):  # noqa: PTH110
                    _skipped(path, "it is a broken link")
                yield path
            elif not path.is_symlink():
                waiting.appendleft(path)
            elif not real.is_relative_to(path.resolve()):
                waiting.append(path)


def _skipped(path: Path, why: str | None) -> None:
    warnings.warn(f"{path} is skipped: {why}", TosaicWarning, stacklevel=1)


def _natural(file: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.as_posix())
