"""The nearest signs in PostgreSQL: through pgvector's HNSW index, or without that extension by a scan."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import BIT

from storage.db.database import Database
from storage.db.schema import vectors
from storage.errors import StoreError

_OLDEST = (0, 8)  # it goes on through the index until enough rows have passed the other conditions
_LONGEST_SEARCH = 1000
_INSTALLED = sa.text("SELECT extnamespace::regnamespace::text, extversion FROM pg_extension WHERE extname = 'vector'")

log = logging.getLogger(__name__)


class PostgresSigns:
    def __init__(self, database: Database, model: int, dimensions: int) -> None:
        self._bits = -(-dimensions // 8) * 8
        with suppress(StoreError), database.writing() as connection:  # it may be absent, or need a superuser
            connection.execute(sa.text("CREATE EXTENSION IF NOT EXISTS vector"))
        with database.transaction() as connection:
            found = connection.execute(_INSTALLED).first()
            can_count_bits = (connection.dialect.server_version_info or ()) >= (14,)
        self._schema = found[0] if found and tuple(map(int, found[1].split(".")[:2])) >= _OLDEST else None
        self.name = "pgvector" if self._schema else "a scan"
        if self._schema:
            column = f"(signs::bit({self._bits})) {self._schema}.bit_hamming_ops"
            index = f"vectors_near_{model % (1 << 64):x} ON vectors USING hnsw ({column}) WHERE model = {model}"
            with database.writing() as connection:
                connection.exec_driver_sql(f"CREATE INDEX IF NOT EXISTS {index}")
        elif can_count_bits:
            log.warning("The catalog has no pgvector 0.8, so each search reads all of a collection's vectors.")
        else:
            raise StoreError("Vectors need pgvector 0.8 or PostgreSQL 14.")

    def nearest(
        self, connection: sa.Connection, select: sa.Select[Any], signs: bytes, count: int, *, narrow: bool
    ) -> Sequence[int]:
        own, wanted = (
            sa.cast(one, BIT(self._bits)) for one in (vectors.c.signs, sa.literal(signs, vectors.c.signs.type))
        )
        if not self._schema:
            return connection.scalars(select.order_by(sa.func.bit_count(own.op("#")(wanted))).limit(count)).all()
        distance = own.op(f"OPERATOR({self._schema}.<~>)", return_type=sa.Float)(wanted)
        if not narrow:
            settings = {"hnsw.iterative_scan": "relaxed_order", "hnsw.ef_search": str(min(count, _LONGEST_SEARCH))}
            connection.execute(sa.select(*(sa.func.set_config(*pair, True) for pair in settings.items())))
            # It gives up early when most of the nearest vectors are on other shelves.
            if len(found := connection.scalars(select.order_by(distance).limit(count)).all()) == count:
                return found
        return connection.scalars(select.order_by(distance + 0).limit(count)).all()  # which no index serves
