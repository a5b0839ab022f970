"""Passages in the catalog, with an index for finding them in a prompt and one for retrieval.

A passage's *space* says who may find it in a prompt: a document's tenant, or the scope that a learned one was made in.
Its *shelf* is its document's tenant and collection. Both are hashes, which keeps the index rows small.
"""

import hashlib
import json
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from storage.db.database import Database
from storage.db.schema import anchors, documents, passages, postings
from storage.document import Passage
from storage.search.anchors import GRAM, SURE_RUN, anchors_of
from storage.search.terms import terms_of

_K1, _B = 1.2, 0.75
_ENDS_READ = 1024  # characters at each end of a long search text
_APART, _SHORT = 12, 96  # characters
_TERMS_SCORED = 64  # the rarest

# The inner limit bounds the work on boilerplate. A passage that is passed over is found by its other anchors.
_ANCHORED = {
    "sqlite": sa.text("""
        SELECT found.hash, found.passage, found.position FROM json_each(:hashes) AS wanted CROSS JOIN anchors AS found
        WHERE found.space = :space AND found.hash = wanted.value AND found.passage IN (
            SELECT passage FROM anchors WHERE space = :space AND hash = wanted.value ORDER BY passage DESC LIMIT 4
        )
    """),
    "postgresql": sa.text("""
        SELECT found.* FROM json_array_elements_text(CAST(:hashes AS json)) AS wanted, LATERAL (
            SELECT hash, passage, position FROM anchors
            WHERE space = :space AND hash = CAST(wanted.value AS bigint) ORDER BY passage DESC LIMIT 4
        ) AS found
    """),
}


def place_of(*names: str) -> int:
    """A space or a shelf."""
    return int.from_bytes(hashlib.sha256(json.dumps(names).encode()).digest()[:8], signed=True)


class PassageIndex:
    def __init__(self, database: Database) -> None:
        self._database = database

    def anchored(self, spaces: Iterable[int], hashes: Collection[int]) -> list[tuple[int, Passage, int]]:
        """What a text with these anchors is likely to hold: a hash, a passage and the anchor's position in it."""
        wanted = json.dumps(sorted(hashes))
        with self._database.transaction() as connection:
            rows = [
                row
                for space in spaces
                for row in connection.execute(
                    _ANCHORED[connection.dialect.name], {"space": space, "hashes": wanted}
                ).all()
            ]
            apart, early = _likely(rows)
            found = _read(connection, apart) | _read(connection, early, sa.func.length(passages.c.text) <= _SHORT)
        return [(anchor, found[number], position) for anchor, number, position in rows if number in found]

    def search(self, tenant: str, collection: str, text: str, count: int) -> list[Passage]:
        """The best by BM25, with statistics of this collection alone. Each shares a term with the text."""
        text = text if len(text) <= 2 * _ENDS_READ else f"{text[:_ENDS_READ]} {text[-_ENDS_READ:]}"
        shelf, terms = place_of(tenant, collection), list(set(terms_of(text)))
        shelved = postings.c.shelf == shelf
        with self._database.transaction() as connection:
            frequencies = connection.execute(
                sa.select(postings.c.term, sa.func.count())
                .where(shelved, postings.c.term.in_(terms))
                .group_by(postings.c.term)
                .order_by(sa.func.count(), postings.c.term)
                .limit(_TERMS_SCORED)
            ).all()
            total, length = connection.execute(
                sa.select(sa.func.count(), sa.func.avg(passages.c.terms)).where(passages.c.shelf == shelf)
            ).one()
            if not frequencies or not length:
                return []
            weights = {term: math.log((total + 1) / (having + 0.5)) for term, having in frequencies}
            damping = postings.c.occurrences + _K1 * (1 - _B) + passages.c.terms * (_K1 * _B / float(length))
            score = sa.func.sum(sa.case(weights, value=postings.c.term) * postings.c.occurrences / damping)
            best = connection.scalars(
                sa.select(postings.c.passage)
                .join(passages, passages.c.number == postings.c.passage)
                .where(shelved, postings.c.term.in_(weights))
                .group_by(postings.c.passage)
                .order_by(score.desc(), postings.c.passage)
                .limit(count)
            ).all()
            found = _read(connection, best)
        return [found[number] for number in best if number in found]


def _likely(rows: Iterable[Sequence[int]]) -> tuple[set[int], set[int]]:
    """Leaves out passages that share a mere phrase with the text. In a large store that is nearly all that come up.

    Returns those with anchors some way apart, and those with one in the first window, which is all that a short
    passage is sure to have.
    """
    positions = defaultdict(list)
    for _, number, position in rows:
        positions[number].append(position)
    apart = {number for number, at in positions.items() if max(at) - min(at) >= _APART}
    return apart, {number for number, at in positions.items() if min(at) <= SURE_RUN - GRAM} - apart


def _read(connection: sa.Connection, numbers: Collection[int], *only: sa.ColumnElement[bool]) -> dict[int, Passage]:
    listed: sa.ColumnElement[Any] = sa.func.unnest(sa.literal(list(numbers), sa.ARRAY(sa.BigInteger))).column_valued()
    if connection.dialect.name == "sqlite":
        listed = sa.func.json_each(json.dumps(list(numbers))).table_valued("value").c.value
    query = (
        sa.select(passages.c.number, passages.c.text, documents.c.id, documents.c.collection, passages.c.opening)
        .outerjoin(documents)
        .where(passages.c.number.in_(sa.select(listed)), *only)
    )
    return {number: Passage(*fields) for number, *fields in connection.execute(query)}


def add_passage(connection: sa.Connection, text: str, tokens: int, space: int, **columns: Any) -> int:
    """Returns its number. It can be retrieved if `columns` gives it a shelf."""
    shelf = columns.get("shelf")
    terms = Counter(() if shelf is None else terms_of(text))
    row = {"text": text, "tokens": tokens, "space": space, "terms": terms.total(), **columns}
    number: int = connection.execute(passages.insert().returning(passages.c.number), row).scalar_one()
    _insert(connection, anchors, [(space, anchor, number, at) for anchor, at in _first_anchors(text).items()])
    _insert(connection, postings, [(shelf, term, number, occurrences) for term, occurrences in terms.items()])
    return number


def remove_passages(connection: sa.Connection, condition: sa.ColumnElement[bool]) -> None:
    """The index rows are worked out from the text again, which saves an index on each table."""
    for row in connection.execute(passages.delete().where(condition).returning(passages)).all():
        _delete(connection, anchors, [(row.space, anchor, row.number) for anchor in _first_anchors(row.text)])
        if row.shelf is not None:
            _delete(connection, postings, [(row.shelf, term, row.number) for term in set(terms_of(row.text))])


def _first_anchors(text: str) -> dict[int, int]:
    return dict(reversed(anchors_of(text)))


def _insert(connection: sa.Connection, table: sa.Table, rows: Sequence[tuple[Any, ...]]) -> None:
    """A passage has hundreds of index rows, and binding them by name would take longer than writing them."""
    if rows:
        marks = ", ".join(["?" if connection.dialect.name == "sqlite" else "%s"] * len(table.columns))
        connection.exec_driver_sql(f"INSERT INTO {table.name} VALUES ({marks})", list(rows))


def _delete(connection: sa.Connection, table: sa.Table, keys: Sequence[tuple[Any, ...]]) -> None:
    if keys:
        names = table.primary_key.columns.keys()
        statement = table.delete().where(*(table.c[name] == sa.bindparam(name) for name in names))
        connection.execute(statement, [dict(zip(names, key, strict=True)) for key in keys])
