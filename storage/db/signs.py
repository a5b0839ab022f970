"""Finds the vectors whose signs differ least from a query's. Each database has its own means for that."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import sqlalchemy as sa

from storage.db.schema import vectors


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
        joined = sa.func.group_concat(vectors.c.passage), sa.cast(sa.func.group_concat(vectors.c.signs, ""), sa.BLOB)
        numbers, found = connection.execute(select.with_only_columns(*joined)).one()
        wanted = np.frombuffer(signs, f"u{math.gcd(len(signs), 8)}")
        differing = np.bitwise_count(np.frombuffer(found or b"", wanted.dtype).reshape(-1, len(wanted)) ^ wanted)
        order = differing.sum(1, dtype=np.uint16).argsort(stable=True)[:count]
        return list(np.fromstring(numbers or "", np.int64, sep=",")[order].tolist())
