"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from blender.countdown import Countdown

T = TypeVar("T")

_BAR_SECONDS = 0.1
_LOG_SECONDS = 10


@contextmanager
def progress_bar(label: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes how many more are done."""
    console = Console(stderr=True)
    countdown = Countdown(total, _BAR_SECONDS if console.is_terminal else _LOG_SECONDS)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[state]}"))
    # A thread that refreshes the bar would take time from what is being measured.
    bar = Progress(*columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal)
    task = bar.add_task(label, total=total, state="")
    advanced_at = time.monotonic()

    def advance(count: int) -> None:
        nonlocal advanced_at
        now = time.monotonic()
        is_due = countdown.advance(count, now - advanced_at)
        advanced_at = now
        if is_due:
            state = _describe(countdown, unit)
            bar.update(task, completed=countdown.done, state=state, refresh=True)
            if not console.is_terminal:
                console.print(f"{label}: {state}", markup=False, highlight=False, soft_wrap=True)

    if console.is_terminal:
        with bar:
            yield advance
    else:
        yield advance


def _describe(countdown: Countdown, unit: str) -> str:
    rate = countdown.per_second
    decimals = 0 if rate > 10 else 2
    left = timedelta(seconds=round(countdown.seconds_left))
    return f"{countdown.done:,}/{countdown.total:,} {unit}, {rate:,.{decimals}f} a second, {left} left"


def progress(items: Sequence[T], label: str, unit: str = "questions") -> Iterator[T]:
    with progress_bar(label, len(items), unit) as advance:
        for item in items:
            yield item
            advance(1)
