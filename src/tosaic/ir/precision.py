"""The least precision that a node asks of the quantiser.

Like origins, new nodes take the current one, so a composite marks its whole interior at once.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from enum import IntEnum


class Precision(IntEnum):
    """Ordered, so that the larger of two satisfies both."""

    DEFAULT = 0
    HIGH = 1
    """16 bits or more, as inside softmax, norms and recurrent cells."""


_current: ContextVar[Precision] = ContextVar("precision", default=Precision.DEFAULT)


def current_precision() -> Precision:
    return _current.get()


@contextmanager
def at_precision(precision: Precision) -> Iterator[None]:
    token = _current.set(precision)
    try:
        yield
    finally:
        _current.reset(token)


def high_precision(enabled: bool = True) -> AbstractContextManager[None]:
    """Keeps the nodes that are made inside at 16 bits or more."""
    return at_precision(Precision.HIGH if enabled else Precision.DEFAULT)
