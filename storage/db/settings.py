"""What a store remembers, so that the processes which share it agree."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import sqlalchemy as sa

from storage.db.database import Database
from storage.db.schema import settings
from storage.headroom import DEFAULT_MAX_SIZE


@dataclass(frozen=True)
class StoreSettings:
    max_size: int | None = DEFAULT_MAX_SIZE
    """The cap on the segment files' bytes, if there is one."""
    kv_dtype: str | None = None
    """None until a model has used the store."""
    max_tenant_size: int | None = None
    """The cap on any one tenant's share of them."""


def read_settings(connection: sa.Connection) -> StoreSettings:
    return StoreSettings(**connection.execute(sa.select(settings)).mappings().one())


def write_settings(connection: sa.Connection, new: StoreSettings) -> None:
    connection.execute(settings.delete())
    connection.execute(settings.insert(), asdict(new))


def change_settings(database: Database, **changes: Any) -> StoreSettings:
    """Makes the changes, if any, and returns what holds then."""
    with database.transaction() as connection:
        found = read_settings(connection)
    if replace(found, **changes) != found:
        with database.writing() as connection:
            write_settings(connection, found := replace(read_settings(connection), **changes))
    return found
