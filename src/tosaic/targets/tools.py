"""Runs one of Arm's tools in a process of its own, which never outlives the call."""

import os
import subprocess
from collections.abc import Sequence

from tosaic.errors import BackendError

TIME_LIMIT_SECONDS = 1800
_LINES_SHOWN = 8


def run_tool(
    name: str, command: Sequence[str | os.PathLike[str]], request: bytes, fix: str
) -> tuple[bytes, str]:
    """The tool's output, and the end of its log as indented lines."""
    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)
    except OSError as error:
        fix = "free some memory, or install it again"
        raise BackendError(f"cannot start {name}: {error}", fix) from error
    with process:
        try:
            answer, errors = process.communicate(request, TIME_LIMIT_SECONDS)
        except subprocess.TimeoutExpired:
            cause = f"{name} did not finish within {TIME_LIMIT_SECONDS} seconds"
            raise BackendError(cause, "compile a smaller model, or a shorter sequence") from None
        finally:
            process.kill()
            process.wait()  # After Ctrl-C, subprocess itself does not.
    lines = [line[:500] for line in errors.decode(errors="replace").splitlines() if line]
    log = "".join(f"\n  {line}" for line in lines[-_LINES_SHOWN:])
    if process.returncode:
        raise BackendError(f"{name} died with exit code {process.returncode}{log}", fix)
    if not answer:
        raise BackendError(f"{name} gave no answer{log}", fix)
    return answer, log
