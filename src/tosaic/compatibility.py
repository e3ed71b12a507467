"""A recipe names the tensors of one graph, so a compile from an old one must build that graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_recipe_format: ContextVar[int | None] = ContextVar("recipe_format", default=None)


@contextmanager
def following_recipe(format: int | None) -> Iterator[None]:
    token = _recipe_format.set(format)
    try:
        yield
    finally:
        _recipe_format.reset(token)


def as_first_release() -> bool:
    """Whether to take the forms that a recipe of format 1 describes."""
    return _recipe_format.get() == 1
