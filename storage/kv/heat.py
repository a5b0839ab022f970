"""How much a segment is in demand: its count of uses, in which a use loses half of its weight each day.

The count is kept as the time at which one use would have given it. So heats compare without being brought up to date,
and two uses are as hot as one use a day later.
"""

import math
from collections.abc import Collection

import sqlalchemy as sa

from storage.db.schema import segments
from storage.kv.references import in_parts

HALF_LIFE_SECONDS = 24 * 3600
NEVER_USED = 0.0


def added(one: float, other: float) -> float:
    return max(one, other) + HALF_LIFE_SECONDS * math.log2(1 + 2 ** (-abs(one - other) / HALF_LIFE_SECONDS))


def heats_of(connection: sa.Connection, keys: Collection[str]) -> dict[str, float]:
    """Of those that a document has, with or without their KV."""
    hottest = sa.select(segments.c.key, sa.func.max(segments.c.heat)).group_by(segments.c.key)
    return {
        row[0]: row[1] for some in in_parts(keys) for row in connection.execute(hottest.where(segments.c.key.in_(some)))
    }
