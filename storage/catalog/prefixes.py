"""The catalog's account of saved prefixes. They are learned text, and so share its cap, its expiry and its deletes.

Each file has a row in `learned`, and a passage that no prompt is matched against. The passage's text lets a delete find
it, and its `opening` is the key of the file before it, with which it goes. Each stored document that begins in the file
has a further row, with that passage and without a file.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import sqlalchemy as sa

from storage.catalog.deletions import DocumentName, deletions_of
from storage.catalog.learned import IS_OF_PREFIX, forget
from storage.db.database import Database
from storage.db.schema import documents, learned, passages
from storage.keys import place_of
from storage.kv.disk_tier import DiskTier
from storage.kv.ledger import Owner
from storage.kv.references import in_parts, unused
from storage.search.indexing import Indexed, PassageRow


@dataclass(frozen=True)
class PrefixPart:
    key: str
    parent: str | None
    text: str
    """Its own, behind enough of its parent's that a match cannot fall between them."""
    documents: Collection[DocumentName]
    used: float
    """Earlier than its parent's, so that a prefix is evicted from its end."""


def keys_of_prefixes(connection: sa.Connection, tenant: str | None = None) -> set[str]:
    """Of the files, evicted or not."""
    own = sa.select(learned.c.key).join(passages).where(IS_OF_PREFIX, learned.c.document.is_(None))
    return set(connection.scalars(own if tenant is None else own.where(learned.c.owner == place_of(tenant))))


class SavedPrefixes:
    def __init__(self, database: Database, disk: DiskTier) -> None:
        self._database, self._disk = database, disk

    def add(self, tenant: str, part: PrefixPart, content: bytes, deletions: int) -> bool:
        """False if its parent has gone, or the tenant has had more than `deletions`. It may raise StoreFullError.

        The row comes before the file, and both under the lock, so no crash leaves a file that a delete would miss.
        """
        with self._database.lock():
            with self._database.writing() as connection:
                if deletions_of(connection, tenant) != deletions:
                    return False
                if part.parent and unused(connection, [part.parent]):
                    return False
                if unused(connection, [part.key]):
                    _enter(connection, tenant, part, len(content))
            self._disk.write(part.key, content, Owner(place_of(tenant), expendable=True, heat=part.used))
        return True

    def touch(self, used: Mapping[str, float]) -> None:
        """`used` has a time for each key, from a prefix's start to its end."""
        for key in reversed(list(used)):
            self._disk.note_use(key)
        with self._database.writing() as connection:
            for some in in_parts(used):
                rows = connection.execute(sa.select(*learned.c["key", "passage"]).where(learned.c.key.in_(some)))
                times = {row.passage: used[row.key] for row in rows}
                if times:
                    own = learned.update().where(learned.c.passage.in_(times))
                    connection.execute(own.values(used=sa.case(times, value=learned.c.passage)))

    def forget(self, key: str) -> None:
        """The file, and all that follow it."""
        with self._database.writing() as connection:
            count = forget(connection, learned.c.key == key)
        if count:
            self._disk.sweep(awaiting=[key])
            self._database.scrub()


def _enter(connection: sa.Connection, tenant: str, part: PrefixPart, size: int) -> None:
    passage = Indexed.of(PassageRow(part.text, 0), place_of("prefixes", tenant, "")).add(
        connection, opening=part.parent
    )
    shared = {"passage": passage, "used": part.used, "owner": place_of(tenant)}
    connection.execute(learned.insert().values(key=part.key, size=size, **shared))
    for collection, name in part.documents:
        number = connection.scalar(
            sa.select(documents.c.number).filter_by(tenant=tenant, collection=collection, id=name)
        )
        if number is not None:
            connection.execute(learned.insert().values(key=f"{part.key}-{number}", size=0, document=number, **shared))
