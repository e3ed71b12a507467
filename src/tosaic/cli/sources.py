"""The user's own Python, named as FILE.py:NAME or MODULE:NAME, and checkpoints for it."""

import pickle
import re
import runpy
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tosaic.errors import InvalidInput, TosaicError

_WRAPPERS = ("state_dict", "model_state_dict", "model", "net")
"""The keys under which training scripts usually save the weights."""
_PREFIXES = re.compile(r"^(?:module\.|_orig_mod\.|model\.)")
"""What DataParallel, torch.compile and Lightning put before each name."""


def is_source(model: Path) -> bool:
    return not model.exists() and re.fullmatch(r".+:\w+", str(model)) is not None


@contextmanager
def users_code(what: str, fix: str) -> Iterator[None]:
    """What goes wrong there is the input's fault, and no bug of tosaic's."""
    try:
        yield
    except TosaicError:
        raise
    except Exception as error:
        raise InvalidInput(f"{what} failed: {error!r}", fix) from error


def named(source: str) -> Any:
    """As under `python FILE` or `python -m MODULE`, its neighbours can be imported."""
    where, _, name = source.rpartition(":")
    is_file = where.lower().endswith(".py")
    sys.path.insert(0, str(Path(where).parent if is_file else Path.cwd()))
    try:
        return runpy.run_path(where)[name] if is_file else getattr(import_module(where), name)
    finally:
        del sys.path[0]


def built_model(source: str, checkpoint: Path | None) -> nn.Module:
    fix = "name a class or a function that makes the model with no arguments, as in net.py:Net"
    with users_code(source, fix):
        found = named(source)
        model = found if isinstance(found, nn.Module) else found()
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"{source} gives a {type(model).__name__}, and not an nn.Module", fix)
    if checkpoint:
        _load(model, checkpoint)
    return model.eval()


def _load(model: nn.Module, path: Path) -> None:
    fix = "save it with torch.save(model.state_dict(), path)"
    try:
        saved = torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        cause = f"{path} holds more than weights, and tosaic does not unpickle code"
        raise InvalidInput(cause, fix) from error
    except Exception as error:
        raise InvalidInput(f"cannot read {path} as a checkpoint: {error!r}", fix) from error
    nested = (saved.get(key) for key in _WRAPPERS) if isinstance(saved, Mapping) else ()
    weights = next((x for x in nested if isinstance(x, Mapping)), saved)
    if not (isinstance(weights, Mapping) and any(isinstance(x, Tensor) for x in weights.values())):
        raise InvalidInput(f"{path} holds no weights by name", fix)
    while weights.keys().isdisjoint(model.state_dict()) and all(map(_PREFIXES.match, weights)):
        weights = {_PREFIXES.sub("", key): x for key, x in weights.items()}
    with users_code(f"loading {path}", "give a checkpoint of this very network"):
        model.load_state_dict(weights)
