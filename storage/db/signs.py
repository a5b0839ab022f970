"""Finds the vectors whose signs differ least from a query's. Each database has its own means for that."""

import math
import sqlite3
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import sqlalchemy as sa

from storage.db.schema import vectors

_JOINS_BYTES_FROM = (3, 37)  # an older SQLite's `group_concat` ends at the first zero byte


class SignIndex(Protocol):
    name: str

    def nearest(
        self, connection: sa.Connection, select: sa.Select[Any], signs: bytes, count: int, *, narrow: bool
    ) -> Sequence[int]:
        """The first `count` results of a select from `vectors`. It is `narrow` if it lists its passages."""


class SqliteSigns:
    """SQLite joins the signs from the index that holds them, as fetching them row by row takes four times as long."""

    name = "a scan"

    def nearest(
        self, connection: sa.Connection, select: sa.Select[Any], signs: bytes, count: int, *, narrow: bool
    ) -> Sequence[int]:
        numbers, found = _joined(connection, select)
        wanted = np.frombuffer(signs, f"u{math.gcd(len(signs), 8)}")
        differing = np.bitwise_count(np.frombuffer(found, wanted.dtype).reshape(-1, len(wanted)) ^ wanted)
        order = differing.sum(1, dtype=np.uint16).argsort(stable=True)[:count]
        return list(np.fromstring(numbers, np.int64, sep=",")[order].tolist())


def _joined(connection: sa.Connection, select: sa.Select[Any]) -> tuple[str, bytes]:
    """The passages' numbers between commas, and their signs end to end. In hexadecimal that takes twice as long."""
    passages = sa.func.group_concat(vectors.c.passage)
    if sqlite3.sqlite_version_info < _JOINS_BYTES_FROM:
        spelled = sa.func.group_concat(sa.func.hex(vectors.c.signs), "")
        numbers, digits = connection.execute(select.with_only_columns(passages, spelled)).one()
        return numbers or "", bytes.fromhex(digits or "")
    raw = sa.cast(sa.func.group_concat(vectors.c.signs, ""), sa.BLOB)
    numbers, signs = connection.execute(select.with_only_columns(passages, raw)).one()
    return numbers or "", signs or b""
