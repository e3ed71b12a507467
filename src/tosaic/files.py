"""Writes several files so that either all of them change, or none does."""

import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tosaic.errors import InvalidInput


def replace_files(folder: Path, files: Mapping[str, bytes], stale: Iterable[str] = ()) -> None:
    """Writes `files` into the folder and removes `stale` ones. Its other files are left alone."""
    try:
        with ExitStack() as undo:
            for missing in reversed([p for p in (folder, *folder.parents) if not p.exists()]):
                missing.mkdir(exist_ok=True)
                undo.callback(_remove_if_empty, missing)
            with (
                _alone_in(folder),
                tempfile.TemporaryDirectory(prefix=".tosaic-", dir=folder) as staging,
            ):
                _swap(folder, Path(staging), files, stale)
            undo.pop_all()
    except OSError as error:
        raise InvalidInput(
            f"cannot write to {folder}: {error.strerror or error}",
            "choose a folder that can be written to, on a disk with room",
        ) from error


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):  # Another compile may have begun to use it.
        folder.rmdir()


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Writers take turns, so that a folder never ends up with files from two of them."""
    with ExitStack() as held:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):  # Some network file systems cannot lock a folder.
                held.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _swap(folder: Path, staging: Path, files: Mapping[str, bytes], stale: Iterable[str]) -> None:
    for name, content in files.items():
        (staging / name).write_bytes(content)
    with ExitStack() as undo:

        def move(source: Path, destination: Path) -> None:
            # Registered first, since Ctrl-C can come between any two statements.
            undo.callback(lambda: source.exists() or destination.replace(source))
            source.replace(destination)

        for index, name in enumerate(dict.fromkeys([*stale, *files])):
            if (folder / name).is_dir():
                raise IsADirectoryError(f"{name} is a folder")
            if (folder / name).exists():
                move(folder / name, staging / f".earlier{index}")
            if name in files:
                move(staging / name, folder / name)
        undo.pop_all()
