"""Text files, which are read whole."""

from pathlib import Path

import webencodings  # type: ignore[import-untyped]

from tosaic.errors import InvalidInput

MAX_BYTES = 2**26
"""As Python's strings, a table takes about twenty times its size."""


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise InvalidInput(f"{path} is over {MAX_BYTES >> 20} MiB", "split it, or use np.save")
    # Numbers are ASCII, so an older code page costs only the accents in titles and names.
    text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="replace")
    if "\0" in text:
        raise InvalidInput(f"cannot read {path}: it is not text", "save it as text, in UTF-8")
    return str(text)
