"""Passages' embeddings: one for each window of a passage, and each embedding model.

A search has the database find the nearest by their signs alone, and then ranks those by their int8 levels.
"""

import hashlib
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import sqlalchemy as sa

from storage.db.database import Database
from storage.db.numbers import among, numbers_of
from storage.db.schema import passages, vectors
from storage.search.candidates import Candidates, best
from storage.search.searched import Searched

_SHORTLIST = 512  # windows
_LISTED_SHARE = 0.2  # a filter that lets fewer passages through is handed to the database


class Vectors:
    """Those of one model, which `model` stands for. Any thread may use it."""

    def __init__(self, database: Database, model: int, dimensions: int) -> None:
        self._database, self._model, self._dimensions = database, model, dimensions
        self._embedded_until = 0
        self._seen_until: int | None = None
        self.signs = database.sign_index(model, dimensions)

    def _is_waiting(self, after: int = 0) -> sa.ColumnElement[bool]:
        embedded = sa.exists().where(vectors.c.passage == passages.c.number, vectors.c.model == self._model)
        is_recent = passages.c.number > max(after, self._embedded_until)
        return sa.and_(is_recent, passages.c.shelf.is_not(None), ~embedded)

    def backlog(self, count: int) -> dict[int, Searched]:
        """Passages that have no vectors, with what is to be embedded of each.

        Those that were stored since the last call come first, so that an edit does not wait for a whole corpus.
        The rest, and always one, are the oldest.
        """
        with self._database.transaction() as connection:
            newest = connection.scalar(sa.select(sa.func.max(passages.c.number))) or 0
            seen = newest if self._seen_until is None else self._seen_until
            new = _texts(connection, count - 1, self._is_waiting(after=seen), newest_first=True)
            oldest = _texts(connection, count - len(new), self._is_waiting())
        # Writers take turns, so no passage with a lower number can still appear.
        self._embedded_until = min(oldest) - 1 if oldest else newest
        self._seen_until = newest
        return new | oldest

    def count_backlog(self) -> int:
        with self._database.transaction() as connection:
            return connection.scalar(sa.select(sa.func.count()).select_from(passages).where(self._is_waiting())) or 0

    def lacking(self, numbers: Collection[int]) -> dict[int, Searched]:
        """The same among these."""
        with self._database.transaction() as connection:
            return _texts(connection, len(numbers), among(connection, passages.c.number, numbers), self._is_waiting())

    def embedded(self, connection: sa.Connection, numbers: Collection[int]) -> set[int]:
        """Those of the passages that have their vectors."""
        own = (among(connection, vectors.c.passage, numbers), vectors.c.model == self._model)
        return set(numbers_of(connection, vectors.c.passage, *own).tolist())

    def is_behind(self, shelves: Sequence[int]) -> bool:
        """Whether a document on these shelves still waits for vectors."""
        # Adding 0 keeps SQLite off the index of shelves, which would take it through all their passages.
        own = ((passages.c.shelf + 0).in_(shelves), (passages.c.document + 0).is_not(None))
        with self._database.transaction() as connection:
            return bool(connection.scalar(sa.select(sa.exists().where(self._is_waiting(), *own))))

    def add(self, embedded: Mapping[int, np.ndarray]) -> None:
        """Each passage's are [windows, dimensions]. One that has gone meanwhile, or has its vectors, is passed over."""
        with self._database.writing() as connection:
            waiting = sa.select(passages.c.number, passages.c.shelf).where(self._is_waiting())
            rows = [
                {"passage": number, "model": self._model, "part": part, "shelf": shelf, **_encoded(vector)}
                for number, shelf in connection.execute(waiting.where(among(connection, passages.c.number, embedded)))
                for part, vector in enumerate(embedded[number])
            ]
            if rows:
                connection.execute(vectors.insert(), rows)

    def nearest(
        self, connection: sa.Connection, candidates: Candidates, query: np.ndarray, count: int
    ) -> dict[int, float]:
        """The best passages' numbers in order, each with the cosine of its best window."""
        allowed, size = candidates.allowed, max(_SHORTLIST, 4 * count)
        share = 1 if allowed is None else len(allowed) / max(1, candidates.count)
        numbers = np.zeros(0, np.int64)
        if share >= _LISTED_SHARE:
            numbers = self._shortlist(connection, candidates, query, round(size / min(1, share)))
        if allowed is not None and len(numbers) < min(len(allowed), size // 4):
            numbers = self._shortlist(connection, candidates, query, size, allowed)
        own = sa.select(vectors.c.passage, vectors.c.levels).filter_by(model=self._model)
        rows = connection.execute(own.where(among(connection, vectors.c.passage, numbers))).all()
        levels = np.frombuffer(b"".join(row[1] for row in rows), np.int8).reshape(-1, self._dimensions).astype("f4")
        # Without BLAS, whose threads would compete with the engine's.
        cosines = np.einsum("wd,d->w", levels, query) / np.sqrt(np.einsum("wd,wd->w", levels, levels)).clip(1)
        owners = np.array([row[0] for row in rows], np.int64)
        return best(owners, cosines, count)

    def _shortlist(
        self,
        connection: sa.Connection,
        candidates: Candidates,
        query: np.ndarray,
        size: int,
        only: np.ndarray | None = None,
    ) -> np.ndarray:
        model = sa.literal(self._model, sa.BigInteger, literal_execute=True)  # so that a partial index can be used
        select = sa.select(vectors.c.passage).where(vectors.c.shelf.in_(candidates.shelves), vectors.c.model == model)
        if only is not None:
            select = select.where(among(connection, vectors.c.passage, only))
        signs = np.packbits(query > 0).tobytes()
        found = np.unique(self.signs.nearest(connection, select, signs, size, narrow=only is not None))
        return found.compress(candidates.admit(found))


class EarlierVectors:
    """The vectors of documents that are about to be replaced. A passage that stays the same keeps its own."""

    def __init__(self, connection: sa.Connection, documents: Collection[int]) -> None:
        """It holds a digest of each passage, as the documents may be large."""
        embedded = sa.exists().where(vectors.c.passage == passages.c.number)
        query = sa.select(*passages.c["number", "subject", "context", "text"])
        rows = connection.execute(query.where(among(connection, passages.c.document, documents), embedded))
        self._numbers = {_digest(Searched(*parts)): number for number, *parts in rows}

    def pass_on(self, connection: sa.Connection, searched: Mapping[int, Searched]) -> None:
        """Copies them, of every model, to those of the new passages that a search sees as it saw an earlier one."""
        earlier = {number: self._numbers.get(_digest(text)) for number, text in searched.items()}
        pairs = [{"new": new, "old": old} for new, old in earlier.items() if old is not None]
        if pairs:
            kept = vectors.c["model", "part", "shelf", "signs", "levels"]
            copies = sa.select(sa.cast(sa.bindparam("new"), vectors.c.passage.type), *kept)
            copies = copies.where(vectors.c.passage == sa.bindparam("old"))
            connection.execute(vectors.insert().from_select([vectors.c.passage, *kept], copies), pairs)


def _digest(searched: Searched) -> bytes:
    return hashlib.sha256(searched.whole.encode()).digest()


def _texts(
    connection: sa.Connection, count: int, *conditions: sa.ColumnElement[bool], newest_first: bool = False
) -> dict[int, Searched]:
    query = sa.select(passages.c.number, passages.c.subject, passages.c.context, passages.c.text).where(*conditions)
    order = passages.c.number.desc() if newest_first else passages.c.number
    rows = connection.execute(query.order_by(order).limit(count))
    return {number: Searched(*parts) for number, *parts in rows}


def _encoded(vector: np.ndarray) -> dict[str, bytes]:
    levels = np.rint(vector * (127 / max(np.abs(vector).max(), 1e-12))).astype(np.int8)
    return {"signs": np.packbits(vector > 0).tobytes(), "levels": levels.tobytes()}
