"""Reads a saved folder back."""

import os
from pathlib import Path

from tosaic.program.folder import SavedFolder
from tosaic.program.program import Program
from tosaic.program.split import SplitProgram


def load(folder: str | os.PathLike[str]) -> Program:
    """A program that `Program.save` wrote. Nothing in the folder is unpickled or imported."""
    saved = SavedFolder(Path(folder))
    try:
        return (SplitProgram if "steps" in saved.manifest else Program).read(saved)
    except (AttributeError, LookupError, TypeError) as error:
        raise saved.damaged(f"its files are not as tosaic writes them ({error!r})") from error
