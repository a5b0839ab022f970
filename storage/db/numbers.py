"""Moves many integers into and out of a statement at once. A row or a parameter for each would take far longer."""

import json
from collections.abc import Collection
from typing import Any

import numpy as np
import sqlalchemy as sa


def among(connection: sa.Connection, column: sa.ColumnElement[Any], numbers: Collection[Any]) -> sa.ColumnElement[bool]:
    listed = numbers.tolist() if isinstance(numbers, np.ndarray) else list(numbers)
    if connection.dialect.name == "sqlite":
        return column.in_(sa.select(sa.func.json_each(json.dumps(listed)).table_valued("value").c.value))
    spelled = sa.literal(f"{{{','.join(map(str, listed))}}}", sa.Text)
    return column == sa.any_(sa.cast(spelled, sa.ARRAY(sa.BigInteger)))


def columns_of(
    connection: sa.Connection, columns: Collection[sa.ColumnElement[Any]], *conditions: sa.ColumnElement[bool]
) -> list[np.ndarray]:
    if connection.dialect.name == "sqlite":
        joined = [sa.func.group_concat(column) for column in columns]
    else:
        joined = [sa.func.string_agg(sa.cast(column, sa.Text), ",") for column in columns]
    found = connection.execute(sa.select(*joined).where(*conditions)).one()
    return [np.fromstring(text or "", np.int64, sep=",") for text in found]


def numbers_of(
    connection: sa.Connection, column: sa.ColumnElement[Any], *conditions: sa.ColumnElement[bool]
) -> np.ndarray:
    return columns_of(connection, [column], *conditions)[0]


def inserted(connection: sa.Connection, table: sa.Table, row: dict[str, Any]) -> int:
    """The new row's number. SQLite has RETURNING only from 3.35, so no statement in the catalog spells that out."""
    return int(connection.execute(table.insert(), row).inserted_primary_key[0])  # type: ignore[index]
