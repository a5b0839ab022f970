"""Lets a process notice the documents that it or any other deletes, whose KV or text it may hold in memory."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import sqlalchemy as sa

from storage.db.database import Database
from storage.db.schema import deletions, documents
from storage.kv.references import in_parts

DocumentName = tuple[str, str]
"""A collection, and an id in it."""


@dataclass(frozen=True)
class Remains:
    """What a tenant's deletions have left. Times are counted in those deletions."""

    texts_since: Mapping[DocumentName, int]
    learned_since: int

    def are_whole(self, names: Collection[DocumentName], since: int) -> bool:
        """Whether these documents have had their texts from then on, and the learned text has not been deleted."""
        if self.learned_since > since:
            return False
        return all(name in self.texts_since and self.texts_since[name] <= since for name in names)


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

    def remains(self, tenant: str, names: Collection[DocumentName]) -> Remains:
        """Of these documents."""
        ids = defaultdict(list)
        for collection, name in names:
            ids[collection].append(name)
        texts_since = {}
        with self._database.transaction() as connection:
            for collection, own in ids.items():
                dated = sa.select(*documents.c["id", "since"]).filter_by(tenant=tenant, collection=collection)
                for some in in_parts(own):
                    for row in connection.execute(dated.where(documents.c.id.in_(some))):
                        texts_since[collection, row.id] = row.since
            learned_since = connection.scalar(sa.select(deletions.c.of_learned).filter_by(tenant=tenant))
        return Remains(texts_since, learned_since or 0)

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


def count_deletion_of_learned(connection: sa.Connection, tenant: str) -> None:
    count_deletion(connection, tenant)
    connection.execute(deletions.update().filter_by(tenant=tenant).values(of_learned=deletions.c.number))


def deletions_of(connection: sa.Connection, tenant: str) -> int:
    return connection.scalar(sa.select(deletions.c.number).filter_by(tenant=tenant)) or 0
