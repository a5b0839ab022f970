"""Stores the cuts that today's rules would not make, gives learned text an owner, marks KV without a key bias, counts
segments' uses, and gives passages their context.
"""

import hashlib
import json
import struct
from contextlib import suppress
from pathlib import Path

import sqlalchemy as sa
from alembic import context, op

from storage.db.schema import TEXT
from storage.keys import place_of
from storage.source_code import is_source_code

revision = "5"
down_revision = "4"

_documents = sa.table("documents", sa.column("number"), sa.column("cuts", sa.JSON))


def upgrade() -> None:
    _store_cuts(connection := op.get_bind())
    _find_owners(connection)
    op.add_column("passages", sa.Column("context", TEXT))
    op.add_column("segments", sa.Column("model", sa.BigInteger))
    op.add_column("segments", sa.Column("tokens", sa.Integer))
    op.add_column("segments", sa.Column("computed", sa.Boolean, nullable=False, server_default=sa.true()))
    op.add_column("segments", sa.Column("heat", sa.Float, nullable=False, server_default="0"))
    if (root := context.config.attributes["root"]) and context.config.attributes["has_documents"]:
        for stray in root.glob("segments/*/.*.tmp"):  # format 1 wrote them there
            stray.unlink()
        _rename_unbiased(connection, root)


def _store_cuts(connection: sa.Connection) -> None:
    op.add_column("documents", sa.Column("cuts", sa.JSON))
    texts = sa.text("SELECT title, text FROM documents WHERE number = :number").columns(title=TEXT, text=TEXT)
    passages = sa.text("SELECT text FROM passages WHERE document = :number ORDER BY number").columns(text=TEXT)
    rules = connection.execute(sa.text("SELECT number, cutting, source FROM documents").columns(source=TEXT))
    for number in [number for number, cutting, source in rules if cutting == 1 or is_source_code(source)]:
        (title, text), cuts, end = connection.execute(texts, {"number": number}).one(), [], 0
        body = f"{title}\n{text}" if title else text
        for passage in connection.scalars(passages, {"number": number}):
            cuts.append((start := body.find(passage, end), end := start + len(passage)))
        if all(start >= 0 for start, _ in cuts):
            connection.execute(_documents.update().filter_by(number=number).values(cuts=cuts))
    if connection.dialect.name != "sqlite" or (connection.dialect.server_version_info or ()) >= (3, 35):
        op.execute("ALTER TABLE documents DROP COLUMN cutting")  # an older SQLite cannot, and nothing reads it


def _find_owners(connection: sa.Connection) -> None:
    """A passage that was learned before format 4 is the store's one tenant's. Among several, it is forgotten."""
    known = sa.text(" UNION ".join(f"SELECT tenant FROM {table}" for table in ("documents", "jobs", "deletions")))
    tenants = connection.scalars(known.columns(tenant=TEXT)).all() or ["default"]
    for tenant in tenants:
        own = "document IN (SELECT number FROM documents WHERE tenant = :tenant) OR :alone"
        update = sa.text(f"UPDATE learned SET owner = :owner WHERE owner IS NULL AND ({own})")
        given = {"owner": place_of(tenant), "alone": len(tenants) == 1}
        connection.execute(update.bindparams(sa.bindparam("tenant", tenant, TEXT), **given))
    unowned = "FROM learned WHERE owner IS NULL"
    passages = connection.scalars(sa.text(f"SELECT passage {unowned} AND passage IS NOT NULL")).all()
    op.execute(f"INSERT INTO garbage SELECT key {unowned}")
    op.execute(f"DELETE FROM anchors WHERE passage IN (SELECT passage {unowned})")
    op.execute(f"DELETE {unowned}")
    for number in passages:
        connection.execute(sa.text("DELETE FROM passages WHERE number = :number"), {"number": number})


def _rename_unbiased(connection: sa.Connection, root: Path) -> None:
    """int8 keys with their bias taken out had a negative scale. They get today's keys, so lossy ones become misses.

    The files are outside the transaction, so each step can be repeated.
    """
    for old in connection.scalars(sa.text("SELECT name FROM files")).all():
        new = hashlib.sha256(f"{old} without bias".encode()).hexdigest()
        source, target = (root / "segments" / key[:2] / f"{key}.safetensors" for key in (old, new))
        if _has_negative_scale(source):
            target.parent.mkdir(exist_ok=True)
            source.replace(target)
        if target.exists():
            with target.open("r+b") as file:
                header = file.read(int.from_bytes(file.read(8), "little"))
                file.seek(8)
                file.write(header.replace(old.encode(), new.encode()))
            for table, column in (("files", "name"), ("segments", "key"), ("learned", "key"), ("garbage", "key")):
                update = sa.text(f"UPDATE {table} SET {column} = :new WHERE {column} = :old")
                connection.execute(update, {"old": old, "new": new})


def _has_negative_scale(path: Path) -> bool:
    """A missing or damaged file is left as it is."""
    with suppress(OSError, ValueError, LookupError, TypeError, struct.error), path.open("rb") as file:
        length = min(int.from_bytes(file.read(8), "little"), 1 << 20)
        keys = json.loads(file.read(length))["layer.000.keys"]
        file.seek(8 + length + keys["data_offsets"][1] - 4)
        return bool(keys["dtype"] == "I8" and struct.unpack("<f", file.read(4))[0] < 0)
    return False
