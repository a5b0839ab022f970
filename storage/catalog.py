"""The catalog: documents' texts, and which segment files each one uses."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from storage.document import Document
from storage.durable import make_folder
from storage.errors import StoreError, StoreFullError

FORMAT = 1

_schema = sa.MetaData()
_format = sa.Table("store_format", _schema, sa.Column("version", sa.Integer, primary_key=True))
_documents = sa.Table(
    "documents",
    _schema,
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("collection", sa.Text, nullable=False),
    sa.Column("id", sa.Text, nullable=False),
    sa.Column("title", sa.Text),
    sa.Column("text", sa.Text, nullable=False),
    sa.Column("metadata", sa.JSON, nullable=False),
    sa.UniqueConstraint("tenant", "collection", "id", name="documents_by_id"),
)
# A document has one set of rows for each model, recipe and salt that it was precomputed under.
_segments = sa.Table(
    "segments",
    _schema,
    sa.Column("document", sa.ForeignKey("documents.number"), primary_key=True),
    sa.Column("start", sa.Integer, primary_key=True),
    sa.Column("key", sa.Text, primary_key=True, index=True),
    sa.Column("stop", sa.Integer, nullable=False),
    sa.Column("tokens", sa.Integer, nullable=False),
)


@dataclass(frozen=True)
class SegmentRow:
    """The characters [start, stop) of a document's body, and the key of their KV."""

    start: int
    stop: int
    tokens: int
    key: str


class Catalog:
    """Safe to use from several threads."""

    def __init__(self, store: Path) -> None:
        self._store = store
        try:
            make_folder(store)
        except OSError as error:
            raise StoreError(f"The store {store} cannot be opened: {error.strerror}.") from error
        url = sa.URL.create("sqlite", database=str(store / "catalog.sqlite"))
        self._engine = sa.create_engine(url, connect_args={"timeout": 30})
        sa.event.listen(self._engine, "connect", lambda connection, _: connection.execute("PRAGMA synchronous=FULL"))
        with self._transaction() as connection:
            version = None
            if sa.inspect(connection).has_table(_format.name):
                version = connection.scalar(sa.select(_format.c.version))
            if version is None:
                connection.exec_driver_sql("PRAGMA journal_mode=WAL")
                _schema.create_all(connection)
                connection.execute(_format.insert().values(version=FORMAT))
            elif version != FORMAT:
                raise StoreError(
                    f"The store {store} has format {version}, from a newer kvblend. This one reads {FORMAT}."
                )

    @contextmanager
    def _transaction(self) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as connection:
                yield connection
        except DBAPIError as error:
            full = getattr(error.orig, "sqlite_errorname", None) == "SQLITE_FULL"
            kind = StoreFullError if full else StoreError
            raise kind(f"The catalog of the store {self._store} cannot be used: {error.orig}.") from error

    def get(self, tenant: str, collection: str, ids: Sequence[str]) -> dict[str, Document]:
        """The documents that exist among `ids`."""
        query = sa.select(_documents).filter_by(tenant=tenant, collection=collection).where(_documents.c.id.in_(ids))
        with self._transaction() as connection:
            return {row.id: Document(row.text, row.id, row.title, row.metadata) for row in connection.execute(query)}

    def put(self, tenant: str, collection: str, entries: Sequence[tuple[Document, Sequence[SegmentRow]]]) -> set[str]:
        """Adds or replaces all of the documents or none. Returns the keys that no document uses any more."""
        with self._transaction() as connection:
            dropped: set[str] = set()
            for document, rows in entries:
                address = {"tenant": tenant, "collection": collection, "id": document.id}
                dropped |= _put(connection, address, document, rows)
            return {
                key for key in dropped if not connection.scalar(sa.select(sa.exists().where(_segments.c.key == key)))
            }

    def close(self) -> None:
        self._engine.dispose()


def _put(
    connection: sa.Connection, address: Mapping[str, Any], document: Document, rows: Sequence[SegmentRow]
) -> set[str]:
    content = {"title": document.title, "text": document.text, "metadata": document.metadata}
    old = connection.execute(sa.select(_documents).filter_by(**address)).first()
    if old is None:
        number = connection.scalar(_documents.insert().values(**address, **content).returning(_documents.c.number))
    else:
        number = old.number
        connection.execute(_documents.update().filter_by(number=number).values(**content))
    dropped: set[str] = set()
    if old is not None and (old.title, old.text) != (document.title, document.text):
        dropped.update(connection.scalars(_segments.delete().filter_by(document=number).returning(_segments.c.key)))
    known = {
        tuple(row)
        for row in connection.execute(sa.select(_segments.c.start, _segments.c.key).filter_by(document=number))
    }
    if added := [{"document": number, **vars(row)} for row in rows if (row.start, row.key) not in known]:
        connection.execute(_segments.insert(), added)
    return dropped
