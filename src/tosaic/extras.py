"""Optional dependencies."""

from importlib import import_module
from types import ModuleType

from tosaic.errors import BackendError


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise BackendError(
            f"this needs tosaic's {extra} extra: {error}",
            f'run: pip install "tosaic[{extra}]"',  # pip keeps the installed tosaic.
        ) from error
