"""The `tosaic` command."""

from tosaic.cli.shell import main

__all__ = ["main"]
