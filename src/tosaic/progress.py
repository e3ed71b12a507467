"""Progress bars for long loops. The library is silent unless its caller asks for them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from operator import length_hint
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from rich.progress import Progress

T = TypeVar("T")

_display: ContextVar["Progress | None"] = ContextVar("display", default=None)


@contextmanager
def shown(enabled: bool = True) -> Iterator[None]:
    """Draws the bars of the work inside on stderr, if that is a terminal, and erases them after."""
    if not enabled or _display.get() is not None:
        yield
        return

    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    display = progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    token = _display.set(display)
    try:
        with display:
            yield
    finally:
        _display.reset(token)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yields `items`, with a bar that lasts as long as the loop."""
    display = _display.get()
    if display is None:
        yield from items
        return

    task = display.add_task(description, total=total or length_hint(items) or None)
    try:
        for item in items:
            yield item
            display.advance(task)
    finally:
        display.remove_task(task)
