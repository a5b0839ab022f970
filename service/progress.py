"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

T = TypeVar("T")

_LOG_SECONDS = 10


@contextmanager
def progress_bar(label: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes how many more are done."""
    console, done = Console(stderr=True), 0
    started = shown = time.monotonic()
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[state]}"))
    # A thread that refreshes the bar would take time from what is being measured.
    bar = Progress(*columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal)
    task = bar.add_task(label, total=total, state="")

    def advance(count: int) -> None:
        nonlocal done, shown
        before, done, now = done, min(done + count, total), time.monotonic()
        if done > before and (done == total or now - shown > (0.1 if console.is_terminal else _LOG_SECONDS)):
            rate, shown = done / max(now - started, 1e-6), now
            left = timedelta(seconds=round((total - done) / rate))
            state = f"{done:,}/{total:,} {unit}, {rate:,.{0 if rate > 10 else 2}f} a second, {left} left"
            bar.update(task, completed=done, state=state, refresh=True)
            if not console.is_terminal:
                console.print(f"{label}: {state}", markup=False, highlight=False, soft_wrap=True)

    if console.is_terminal:
        with bar:
            yield advance
    else:
        yield advance


def progress(items: Sequence[T], label: str, unit: str = "questions") -> Iterator[T]:
    with progress_bar(label, len(items), unit) as advance:
        for item in items:
            yield item
            advance(1)
