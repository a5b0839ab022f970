"""The catalog's Alembic migrations. A revision is named after the store format that it leads to."""

import threading
from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from storage.db.schema import FORMAT, store_format, tables, totals
from storage.db.settings import StoreSettings, write_settings

_ONE_AT_A_TIME = threading.Lock()  # Alembic keeps its context in module globals


def migrate(connection: sa.Connection, root: Path, version: int | None) -> None:
    """Brings a catalog to today's format. Without a version it is a new one."""
    config = Config(attributes={"connection": connection, "root": root})
    config.set_main_option("script_location", "storage.db:migrations")
    if version is None:
        tables.create_all(connection)
        connection.execute(totals.insert(), {"file_bytes": 0})
        write_settings(connection, StoreSettings())
    with _ONE_AT_A_TIME:
        command.stamp(config, str(version or FORMAT))  # format 1 has no revision table
        command.upgrade(config, "head")
    connection.execute(store_format.delete())
    connection.execute(store_format.insert(), {"version": FORMAT})
