"""Passages in the catalog, and the index for finding them in a prompt.

A passage's *space* says who may find it in a prompt: a document's tenant, or the scope that a learned one was made in.
Its *shelf* is its document's tenant and collection. Both are hashes, which keeps the index rows small.

A passage with a shelf and no document is *hidden*: no search finds it. A document's passages are indexed while hidden,
and hidden again before they are removed, so the store's lock is held for only a few of them at a time.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Sequence

import sqlalchemy as sa

from storage.db.database import Database
from storage.db.numbers import among
from storage.db.schema import documents, passages
from storage.document import Passage
from storage.search.anchors import GRAM, SURE_RUN
from storage.search.bounds import UNBOUNDED, Bounds

_APART, _SHORT = 10, 96  # characters, folded and not
_PER_ANCHOR = 4
_PER_ANCHOR_BOUND = 64  # most of them may lie outside the bounds

HIDDEN = sa.and_(passages.c.document.is_(None), passages.c.shelf.is_not(None))

# The inner limit bounds the work on boilerplate. A passage that is passed over is found by its other anchors.
_ANCHORED = {
    "sqlite": sa.text("""
        SELECT found.hash, found.passage, found.position FROM json_each(:hashes) AS wanted CROSS JOIN anchors AS found
        WHERE found.space = :space AND found.hash = wanted.value AND found.passage IN (
            SELECT passage FROM anchors WHERE space = :space AND hash = wanted.value ORDER BY passage DESC LIMIT :most
        )
    """),
    "postgresql": sa.text("""
        SELECT found.* FROM json_array_elements_text(CAST(:hashes AS json)) AS wanted, LATERAL (
            SELECT hash, passage, position FROM anchors
            WHERE space = :space AND hash = CAST(wanted.value AS bigint) ORDER BY passage DESC LIMIT :most
        ) AS found
    """),
}


class PassageIndex:
    def __init__(self, database: Database) -> None:
        self._database = database

    def anchored(
        self, spaces: Iterable[int], hashes: Collection[int], telling: Container[int] = (), bounds: Bounds = UNBOUNDED
    ) -> list[tuple[int, Passage, int]]:
        """What a text with these anchors is likely to hold: a hash, a passage and the anchor's position in it.

        A `telling` anchor stands for so many tokens that one is enough.
        """
        wanted = {"hashes": json.dumps(sorted(hashes)), "most": _PER_ANCHOR_BOUND if bounds else _PER_ANCHOR}
        with self._database.transaction() as connection:
            rows = [
                row
                for space in spaces
                for row in connection.execute(_ANCHORED[connection.dialect.name], {"space": space, **wanted}).all()
            ]
            apart, early = _likely(rows)
            apart |= {number for anchor, number, _ in rows if anchor in telling}
            if bounds:
                outside = _outside(connection, bounds, apart | early)
                apart, early = apart - outside, early - outside
            found = _read(connection, apart) | _read(connection, early, sa.func.length(passages.c.text) <= _SHORT)
        return [(anchor, found[number], position) for anchor, number, position in rows if number in found]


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


def _outside(connection: sa.Connection, bounds: Bounds, numbers: Collection[int]) -> set[int]:
    """Those of the passages that lie on a shelf, and whose document is not within the bounds."""
    shelved = (among(connection, passages.c.number, numbers), passages.c.shelf.is_not(None))
    owners = connection.execute(sa.select(passages.c.number, passages.c.document).where(*shelved)).all()
    named = among(connection, documents.c.number, {document or 0 for _, document in owners})
    within = set(bounds.numbers(connection, named))
    return {number for number, document in owners if document not in within}


def _read(connection: sa.Connection, numbers: Collection[int], *only: sa.ColumnElement[bool]) -> dict[int, Passage]:
    query = (
        sa.select(*passages.c["number", "text"], *documents.c["id", "collection"], passages.c.opening, documents.c.salt)
        .outerjoin(documents)
        .where(among(connection, passages.c.number, numbers), ~HIDDEN, *only)
    )
    return {number: Passage(*fields) for number, *fields in connection.execute(query)}
