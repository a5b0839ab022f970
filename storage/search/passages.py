"""Passages in the catalog, with an index for finding them in a prompt and one for retrieval.

A passage's *space* says who may find it in a prompt: a document's tenant, or the scope that a learned one was made in.
Its *shelf* is its document's tenant and collection. Both are hashes, which keeps the index rows small.

A passage with a shelf and no document is *hidden*: no search finds it. A document's passages are indexed while hidden,
and hidden again before they are removed, so the store's lock is held for only a few of them at a time.
"""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from storage.db.database import Database
from storage.db.schema import documents, passages, postings
from storage.document import Passage
from storage.search.anchors import GRAM, SURE_RUN
from storage.search.terms import terms_of

_K1, _B = 1.2, 0.75
_ENDS_READ = 1024  # characters at each end of a long search text
_APART, _SHORT = 10, 96  # characters, folded and not
_TERMS_SCORED = 64  # the rarest

HIDDEN = sa.and_(passages.c.document.is_(None), passages.c.shelf.is_not(None))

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
                .where(shelved, postings.c.term.in_(weights), ~HIDDEN)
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
        .where(passages.c.number.in_(sa.select(listed)), ~HIDDEN, *only)
    )
    return {number: Passage(*fields) for number, *fields in connection.execute(query)}
