"""Counts that searches need. Large ones are slow to take and change little, so they are kept for a minute."""

import threading
from collections.abc import Callable, Hashable, MutableMapping
from typing import Any

import sqlalchemy as sa
from cachetools import TTLCache

_LARGE = 5000
_kept: MutableMapping[Hashable, tuple[Any, ...]] = TTLCache(10_000, 60)
_lock = threading.Lock()


def counted_part(connection: sa.Connection, name: Hashable, whole: int, count: Callable[[], int]) -> int:
    """Of a part of a `whole` that has been counted. Zero is not kept, as it would hide what is stored meanwhile."""
    key = (connection.engine.url, name)
    with _lock:
        row = _kept.get(key)
    if row is None:
        row = (count(),)
        if row[0] and whole >= _LARGE:
            with _lock:
                _kept[key] = row
    return int(row[0])


def counted(connection: sa.Connection, name: Hashable, query: sa.Executable) -> tuple[Any, ...]:
    """The query's one row, which starts with a count."""
    key = (connection.engine.url, name)
    with _lock:
        row = _kept.get(key)
    if row is None:
        row = tuple(connection.execute(query).one())
        if row[0] >= _LARGE:
            with _lock:
                _kept[key] = row
    return row
