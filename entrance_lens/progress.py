"""Messages and progress bars. They go to stderr, so that stdout carries data alone."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from time import monotonic
from typing import TypeVar

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

LOG_SECONDS = 30.0
"""With no terminal, as under Slurm, a stage that is under way writes a line this often."""
RECENT_SECONDS = 30.0
"""The speed in tokens is that of about so long a time."""
RELAY_SECONDS = 1.0

T = TypeVar("T")
console = Console(stderr=True, markup=False, highlight=False, emoji=False)


class Stage:
    """How far some work has got.

    Until an item is done, its pace is judged from the samples so far, if `samples_each` says how many an item takes.
    """

    def __init__(self, title: str, total: int | None, done: int, samples_each: int | None) -> None:
        self.title = title
        self.total = total
        self.done = done
        self.samples_each = samples_each
        self._start = monotonic()
        self._done_before = done
        self._tokens = 0
        self._samples = 0.0
        self._readings = deque([(self._start, 0)])
        self._pace = (0.0, 0.0)
        """The seconds that had passed, and the items that they had brought, when either was last known."""

    def advance(self, count: int) -> None:
        self.done = self.done + count
        self._samples = 0.0
        self._note_pace()

    def sampled(self, tokens: int, samples: float) -> None:
        self._tokens += tokens
        if self.samples_each and self.done == self._done_before:
            self._samples += samples
            self._note_pace()

    def _note_pace(self) -> None:
        self._pace = monotonic() - self._start, self._items() - self._done_before

    def _items(self) -> float:
        return self.done + self._samples / (self.samples_each or 1)

    def _tokens_a_second(self) -> float:
        now = monotonic()
        self._readings.append((now, self._tokens))
        while now - self._readings[1][0] >= RECENT_SECONDS:
            self._readings.popleft()
        then, tokens = self._readings[0]
        return (self._tokens - tokens) / max(now - then, 1e-9)

    def _seconds_left(self) -> float | None:
        seconds, items = self._pace
        if self.total is None or items <= 0:
            return None
        return max(0.0, self._start + seconds * (self.total - self._done_before) / items - monotonic())

    def __str__(self) -> str:
        count = f"{self.done:,}" if self.total is None else f"{self.done:,}/{self.total:,}"
        told = [f"{count} in {timedelta(seconds=int(monotonic() - self._start))}"]
        if speed := self._tokens_a_second():
            told.append(f"{speed:,.0f} tokens/s")
        if self.done != self.total and (left := self._seconds_left()):
            bound = "up to " if self.done == self._done_before else ""
            told.append(f"{bound}{timedelta(seconds=round(left))} left")
        return ", ".join(told)

    def __rich__(self) -> RenderableType:
        row = Table.grid(padding=(0, 1))
        row.add_row(f"{self.title:<30}", ProgressBar(self.total, self._items(), width=10), str(self))
        return row


_silent = ContextVar("silent", default=False)
_showing: ContextVar["Stage | Tally | None"] = ContextVar("showing", default=None)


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


class Tally:
    """The sampling that is done where no bar shows, until it is taken to one."""

    def __init__(self) -> None:
        self.tokens = 0
        self.samples = 0.0

    def sampled(self, tokens: int, samples: float) -> None:
        self.tokens += tokens
        self.samples += samples

    def take(self) -> tuple[int, float]:
        taken = (self.tokens, self.samples)
        self.tokens = 0
        self.samples = 0.0
        return taken


@contextmanager
def relayed(send: Callable[[int, float], object]) -> Iterator[None]:
    """For a worker: the sampling inside it is sent on, at most every second."""

    class Relay(Tally):
        last = monotonic()

        def sampled(self, tokens: int, samples: float) -> None:
            super().sampled(tokens, samples)
            if monotonic() - self.last >= RELAY_SECONDS:
                self.last = monotonic()
                send(*self.take())

    token = _showing.set(relay := Relay())
    try:
        yield
    finally:
        _showing.reset(token)
        send(*relay.take())


def sampled(tokens: int, samples: float) -> None:
    """Tell the bar that is showing of new tokens, and of how many samples' worth of work they are."""
    if stage := _showing.get():
        stage.sampled(tokens, samples)


@contextmanager
def bar(
    title: str, total: int | None, done: int = 0, *, samples_each: int | None = None
) -> Iterator[Callable[[int], None]]:
    """A bar with the speed and the time left. Yields a function that takes how many more items are done."""
    stage = Stage(title, total, done, samples_each)
    if _silent.get():
        yield stage.advance
        return
    token = _showing.set(stage)
    try:
        with Live(stage, console=console) if console.is_interactive else _logged(stage):
            yield stage.advance
    finally:
        _showing.reset(token)


def counted(title: str, pieces: Iterable[T], size: Callable[[T], int], total: int | None = None) -> Iterator[T]:
    """The pieces, under a bar that counts the items in each."""
    with bar(title, total) as advance:
        for piece in pieces:
            advance(size(piece))
            yield piece


@contextmanager
def _logged(stage: Stage) -> Iterator[None]:
    over = threading.Event()

    def write() -> None:
        console.print(f"{stage.title}: {stage}", soft_wrap=True)

    def keep_writing() -> None:
        while not over.wait(LOG_SECONDS):
            write()

    (writer := threading.Thread(target=keep_writing, daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        writer.join()
        write()
