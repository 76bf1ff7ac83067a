"""Messages and progress bars. They go to stderr, so that stdout carries data alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich import progress
from rich.console import Console

console = Console(stderr=True, markup=False, highlight=False, emoji=False)


_silent = ContextVar("silent", default=False)


def say(message: str) -> None:
    if not _silent.get():
        console.print(message, soft_wrap=True)


@contextmanager
def silenced() -> Iterator[None]:
    """No new messages or bars. A bar that is already showing goes on."""
    token = _silent.set(True)
    try:
        yield
    finally:
        _silent.reset(token)


@contextmanager
def bar(title: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """A bar with the time left. Yields a function that takes how many more items are done."""
    columns = (
        progress.TextColumn("{task.description:<34}", markup=False),
        progress.BarColumn(bar_width=20),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress(*columns, console=console, speed_estimate_period=3600, disable=_silent.get()) as display:
        task = display.add_task(title, total=total, completed=done)
        display.advance(task, 0)  # A first reading, so that one finished item gives a rate.
        yield lambda count: display.advance(task, count)
