"""Writes several files so that either all of them change, or none does."""

import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

from tosaic.errors import InvalidInput


def replace_files(folder: Path, files: Mapping[str, bytes], stale: Iterable[str] = ()) -> None:
    """Writes `files` into the folder and removes `stale` ones. Its other files are left alone."""
    try:
        with ExitStack() as undo:
            for missing in reversed([p for p in (folder, *folder.parents) if not p.exists()]):
                missing.mkdir(exist_ok=True)
                undo.callback(missing.rmdir)
            with tempfile.TemporaryDirectory(prefix=".tosaic-", dir=folder) as staging:
                _swap(folder, Path(staging), files, stale)
            undo.pop_all()
    except OSError as error:
        raise InvalidInput(
            f"cannot write to {folder}: {error.strerror or error}",
            "choose a folder that can be written to, on a disk with room",
        ) from error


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
