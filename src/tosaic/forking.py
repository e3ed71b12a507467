"""Keeps PyTorch usable in a forked child, such as a worker of `multiprocessing` on Linux."""

from pathlib import Path

import torch

_FORKED_WITHOUT_EXEC = 0x40
"""PF_FORKNOEXEC, among a Linux process's flags."""


def avoid_inherited_threads() -> None:
    """A child would wait for ever for its parent's OpenMP threads, so it uses none.

    PyTorch's own DataLoader does the same in its workers.
    """
    if _is_forked():
        torch.set_num_threads(1)


def _is_forked() -> bool:
    """Asks the kernel, since tosaic may have been imported only after the fork."""
    try:
        status = Path("/proc/self/stat").read_bytes()
    except OSError:
        return False  # Other systems spawn their workers.
    return bool(int(status.rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
