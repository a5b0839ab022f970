"""Lets a process notice the documents that it or any other deletes, whose KV it may hold in memory."""

import sqlalchemy as sa

from storage.db.database import Database
from storage.db.schema import deletions


class Deletions:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._known = self._read()

    def _read(self) -> dict[str, int]:
        with self._database.transaction() as connection:
            return {row.tenant: row.number for row in connection.execute(sa.select(deletions))}

    def number(self, tenant: str) -> int:
        with self._database.transaction() as connection:
            return deletions_of(connection, tenant)

    def known(self, tenant: str) -> int:
        """How many it had had at the last `news`."""
        return self._known.get(tenant, 0)

    def news(self) -> list[str]:
        """The tenants that have had any since the last call. One thread at a time may ask."""
        known, self._known = self._known, self._read()
        return [tenant for tenant, number in self._known.items() if number != known.get(tenant)]


def count_deletion(connection: sa.Connection, tenant: str) -> None:
    """Replacing a text deletes the old one."""
    raised = deletions.update().filter_by(tenant=tenant).values(number=deletions.c.number + 1)
    if not connection.execute(raised).rowcount:
        connection.execute(deletions.insert(), {"tenant": tenant, "number": 1})


def deletions_of(connection: sa.Connection, tenant: str) -> int:
    return connection.scalar(sa.select(deletions.c.number).filter_by(tenant=tenant)) or 0
