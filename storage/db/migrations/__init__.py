"""The catalog's Alembic migrations. A revision is named after the store format that it leads to."""

import threading
from collections.abc import Callable
from pathlib import Path

import sqlalchemy as sa

from storage.db.schema import FORMAT, store_format, tables, totals
from storage.db.settings import StoreSettings, write_settings

Reindex = Callable[[sa.Connection, int], None]
"""It runs on today's tables, and is told the format that they had."""

_ONE_AT_A_TIME = threading.Lock()  # Alembic keeps its context in module globals


def migrate(connection: sa.Connection, root: Path | None, version: int | None, reindex: Reindex | None) -> None:
    """Brings a catalog to today's format. Without a version it is a new one. `root` is its folder, if it has one.

    A replica's ledger has no `reindex`, since its documents and their keys are in the cluster's catalog.
    """
    if version is None:
        tables.create_all(connection)
        connection.execute(totals.insert(), {"file_bytes": 0})
        write_settings(connection, StoreSettings())
    else:
        from alembic import command, config  # it takes a while to import

        settings = config.Config(attributes={"connection": connection, "root": root, "has_documents": bool(reindex)})
        settings.set_main_option("script_location", "storage.db:migrations")
        with _ONE_AT_A_TIME:
            command.stamp(settings, str(version))
            command.upgrade(settings, "head")
        if reindex:
            reindex(connection, version)
    connection.execute(store_format.delete())
    connection.execute(store_format.insert(), {"version": FORMAT})
