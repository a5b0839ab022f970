"""The catalog's tables."""

import re

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import BIT

FORMAT = 6


class _WithoutNul(sa.TypeDecorator[str]):
    """PostgreSQL's text cannot hold U+0000. The escapes keep the order of texts, by which documents are paged."""

    impl = sa.Text(collation="C")
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and value.replace("\1", "\1\2").replace("\0", "\1\1")

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and re.sub("\1([\1\2])", lambda escape: chr(ord(escape[1]) - 1), value)


class _Bits(sa.TypeDecorator[bytes]):
    """Bytes as a bit string, which is the type that PostgreSQL and pgvector count bits of."""

    impl = BIT(varying=True)
    cache_ok = True

    def process_bind_param(self, value: bytes | None, dialect: sa.Dialect) -> str | None:
        return None if value is None else f"{int.from_bytes(value):0{8 * len(value)}b}"


SIGNS = sa.LargeBinary().with_variant(_Bits(), "postgresql")
TEXT = sa.Text().with_variant(_WithoutNul(), "postgresql")
NUMBER = sa.Integer().with_variant(sa.BigInteger(), "postgresql")  # SQLite numbers only an INTEGER key by itself

tables = sa.MetaData()
store_format = sa.Table("store_format", tables, sa.Column("version", sa.Integer, primary_key=True))
documents = sa.Table(
    "documents",
    tables,
    sa.Column("number", NUMBER, primary_key=True),
    sa.Column("tenant", TEXT, nullable=False),
    sa.Column("collection", TEXT, nullable=False),
    sa.Column("id", TEXT, nullable=False),
    sa.Column("title", TEXT),
    sa.Column("metadata", sa.JSON, nullable=False),
    sa.Column("text", TEXT, nullable=False),
    sa.Column("source", TEXT),
    sa.Column("origin", TEXT),  # the file that may replace it (`origins.py`)
    sa.Column("own_title", TEXT),  # the one in a file's text, which is shown if it has no other
    sa.Column("page_starts", sa.JSON),
    sa.Column("cuts", sa.JSON),
    sa.Column("salt", TEXT, nullable=False, server_default=""),  # the last that it was sent with, for a restore
    # How many deletions its tenant had had when it got its text.
    sa.Column("since", sa.BigInteger, nullable=False, server_default="0"),
    sa.UniqueConstraint("tenant", "collection", "id", name="documents_by_id"),
)
# The KV that a document uses: one set of rows for each model, recipe and salt that it was precomputed under.
segments = sa.Table(
    "segments",
    tables,
    sa.Column("document", sa.ForeignKey("documents.number"), primary_key=True),
    sa.Column("key", TEXT, primary_key=True, index=True),
    sa.Column(
        "model", sa.BigInteger
    ),  # a hash of the model, recipe and dtype. Before format 5 it and the next are null.
    sa.Column("tokens", sa.Integer),
    sa.Column("computed", sa.Boolean, nullable=False, server_default=sa.true()),  # ever, even if evicted since
    sa.Column("heat", sa.Float, nullable=False, server_default="0"),
)
# Segments' texts: a document's as it was cut last, or with no document, one that was learned from traffic.
passages = sa.Table(
    "passages",
    tables,
    sa.Column("number", NUMBER, primary_key=True),
    sa.Column("document", sa.ForeignKey("documents.number"), index=True),
    sa.Column("space", sa.BigInteger, nullable=False),
    sa.Column("shelf", sa.BigInteger),
    sa.Column("tokens", sa.Integer, nullable=False),
    sa.Column("terms", sa.Integer, nullable=False),
    sa.Column("opening", TEXT),
    sa.Column("text", TEXT, nullable=False),
    sa.Column("start", sa.Integer, nullable=False, server_default="0"),
    sa.Column("heading", TEXT),
    sa.Column("page", sa.Integer),
    sa.Column("context", TEXT),
    sa.Column("subject", TEXT),
    sa.Index("passages_by_shelf", "shelf", "terms"),
    sqlite_autoincrement=True,  # a number is never used again, so a stray index row cannot point at another's text
)
anchors = sa.Table(
    "anchors",
    tables,
    sa.Column("space", sa.BigInteger, primary_key=True),
    sa.Column("hash", sa.BigInteger, primary_key=True),
    sa.Column("passage", NUMBER, primary_key=True),
    sa.Column("position", sa.Integer, nullable=False),
    sqlite_with_rowid=False,
)
postings = sa.Table(
    "postings",
    tables,
    sa.Column("term", sa.BigInteger, primary_key=True),  # a hash of the shelf and the term
    sa.Column("passage", NUMBER, primary_key=True),
    sa.Column("occurrences", sa.Integer, nullable=False),
    sa.Column("length", sa.Integer, nullable=False),  # the passage's, in terms
    sqlite_with_rowid=False,
)
vectors = sa.Table(
    "vectors",
    tables,
    sa.Column("passage", NUMBER, primary_key=True),
    sa.Column("model", sa.BigInteger, primary_key=True),
    sa.Column("part", sa.Integer, primary_key=True),
    sa.Column("shelf", sa.BigInteger, nullable=False),
    sa.Column("signs", SIGNS, nullable=False),
    sa.Column("levels", sa.LargeBinary, nullable=False),
    sa.Index("vectors_by_shelf", "shelf", "model", "passage", "signs"),
)
attributes = sa.Table(
    "attributes",
    tables,
    sa.Column("field", sa.BigInteger, primary_key=True),  # a hash of the shelf and the field's name
    sa.Column("value", TEXT, primary_key=True),
    sa.Column("document", NUMBER, primary_key=True, index=True),
    sqlite_with_rowid=False,
)
# KV made from traffic: for a passage of its own, or for a document that was stored under another salt or model.
learned = sa.Table(
    "learned",
    tables,
    sa.Column("key", TEXT, primary_key=True),
    sa.Column("passage", sa.ForeignKey("passages.number")),
    sa.Column("document", sa.ForeignKey("documents.number"), index=True),
    sa.Column("size", sa.BigInteger, nullable=False),
    sa.Column("used", sa.Float, nullable=False, index=True),
    sa.Column("owner", sa.BigInteger),  # a hash of the tenant
)
jobs = sa.Table(
    "jobs",
    tables,
    sa.Column("number", NUMBER, primary_key=True),
    sa.Column("id", TEXT, nullable=False, unique=True),
    sa.Column("tenant", TEXT, nullable=False, index=True),
    sa.Column("salt", TEXT, nullable=False),
    sa.Column("collection", TEXT, nullable=False),
    sa.Column("status", TEXT, nullable=False, index=True),
    sa.Column("created", sa.BigInteger, nullable=False),
    sa.Column("total", sa.Integer, nullable=False),
    sa.Column("completed", sa.Integer, nullable=False),
    sa.Column("finished", sa.BigInteger, index=True),
    sa.Column("bounds", sa.BigInteger),  # a hash of those of the key that sent it, if it has any
)
# A job's documents that are still to do, and those that failed.
job_documents = sa.Table(
    "job_documents",
    tables,
    sa.Column("job", sa.ForeignKey("jobs.number"), primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True),
    sa.Column("id", TEXT, nullable=False),
    sa.Column("error", TEXT),
    sa.Column("attempts", sa.Integer, nullable=False, server_default="0"),  # that a process did not outlive
)
# The ledger: a row for each file on disk, and their sum.
files = sa.Table(
    "files",
    tables,
    sa.Column("name", TEXT, primary_key=True),
    sa.Column("size", sa.BigInteger, nullable=False),
    sa.Column("used", sa.Float, nullable=False),  # its heat
    sa.Column("owner", sa.BigInteger),
    sa.Column("priority", sa.Integer, nullable=False, server_default="1"),  # the lowest is evicted first
    sa.Index("files_by_use", "priority", "used", "name"),
    sa.Index("files_by_owner", "owner", "size"),
)
totals = sa.Table("totals", tables, sa.Column("file_bytes", sa.BigInteger, nullable=False))
# Keys whose files are to be removed, unless something has claimed them again.
garbage = sa.Table("garbage", tables, sa.Column("key", TEXT, nullable=False))
settings = sa.Table(
    "settings",
    tables,
    sa.Column("max_size", sa.BigInteger),
    sa.Column("kv_dtype", TEXT),
    sa.Column("max_tenant_size", sa.BigInteger),
)
# How many documents each tenant has had deleted, by which a server notices another process's deletes.
deletions = sa.Table(
    "deletions",
    tables,
    sa.Column("tenant", TEXT, primary_key=True),
    sa.Column("number", sa.BigInteger, nullable=False),
    sa.Column("of_learned", sa.BigInteger, nullable=False, server_default="0"),  # the last that took all learned text
)
