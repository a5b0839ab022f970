"""The catalog's tables."""

import re

import sqlalchemy as sa

FORMAT = 3


class _WithoutNul(sa.TypeDecorator[str]):
    """PostgreSQL's text cannot hold U+0000. The escapes keep the order of texts, by which documents are paged."""

    impl = sa.Text(collation="C")
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and value.replace("\1", "\1\2").replace("\0", "\1\1")

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and re.sub("\1([\1\2])", lambda escape: chr(ord(escape[1]) - 1), value)


TEXT = sa.Text().with_variant(_WithoutNul(), "postgresql")
_NUMBER = sa.Integer().with_variant(sa.BigInteger(), "postgresql")  # SQLite numbers only an INTEGER key by itself

tables = sa.MetaData()
store_format = sa.Table("store_format", tables, sa.Column("version", sa.Integer, primary_key=True))
documents = sa.Table(
    "documents",
    tables,
    sa.Column("number", _NUMBER, primary_key=True),
    sa.Column("tenant", TEXT, nullable=False),
    sa.Column("collection", TEXT, nullable=False),
    sa.Column("id", TEXT, nullable=False),
    sa.Column("title", TEXT),
    sa.Column("metadata", sa.JSON, nullable=False),
    sa.Column("text", TEXT, nullable=False),
    sa.Column("source", TEXT),
    sa.UniqueConstraint("tenant", "collection", "id", name="documents_by_id"),
)
# The KV that a document uses: one set of rows for each model, recipe and salt that it was precomputed under.
segments = sa.Table(
    "segments",
    tables,
    sa.Column("document", sa.ForeignKey("documents.number"), primary_key=True),
    sa.Column("key", TEXT, primary_key=True, index=True),
)
# Segments' texts: a document's as it was cut last, or with no document, one that was learned from traffic.
passages = sa.Table(
    "passages",
    tables,
    sa.Column("number", _NUMBER, primary_key=True),
    sa.Column("document", sa.ForeignKey("documents.number"), index=True),
    sa.Column("space", sa.BigInteger, nullable=False),
    sa.Column("shelf", sa.BigInteger),
    sa.Column("tokens", sa.Integer, nullable=False),
    sa.Column("terms", sa.Integer, nullable=False),
    sa.Column("opening", TEXT),
    sa.Column("text", TEXT, nullable=False),
    sa.Index("passages_by_shelf", "shelf", "terms"),
    sqlite_autoincrement=True,  # a number is never used again, so a stray index row cannot point at another's text
)
anchors = sa.Table(
    "anchors",
    tables,
    sa.Column("space", sa.BigInteger, primary_key=True),
    sa.Column("hash", sa.BigInteger, primary_key=True),
    sa.Column("passage", _NUMBER, primary_key=True),
    sa.Column("position", sa.Integer, nullable=False),
    sqlite_with_rowid=False,
)
postings = sa.Table(
    "postings",
    tables,
    sa.Column("shelf", sa.BigInteger, primary_key=True),
    sa.Column("term", TEXT, primary_key=True),
    sa.Column("passage", _NUMBER, primary_key=True),
    sa.Column("occurrences", sa.Integer, nullable=False),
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
)
jobs = sa.Table(
    "jobs",
    tables,
    sa.Column("number", _NUMBER, primary_key=True),
    sa.Column("id", TEXT, nullable=False, unique=True),
    sa.Column("tenant", TEXT, nullable=False, index=True),
    sa.Column("salt", TEXT, nullable=False),
    sa.Column("collection", TEXT, nullable=False),
    sa.Column("status", TEXT, nullable=False, index=True),
    sa.Column("created", sa.BigInteger, nullable=False),
    sa.Column("total", sa.Integer, nullable=False),
    sa.Column("completed", sa.Integer, nullable=False),
)
# A job's documents that are still to do, and those that failed.
job_documents = sa.Table(
    "job_documents",
    tables,
    sa.Column("job", sa.ForeignKey("jobs.number"), primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True),
    sa.Column("id", TEXT, nullable=False),
    sa.Column("error", TEXT),
)
# The ledger: a row for each file on disk, and their sum.
files = sa.Table(
    "files",
    tables,
    sa.Column("name", TEXT, primary_key=True),
    sa.Column("size", sa.BigInteger, nullable=False),
    sa.Column("used", sa.Float, nullable=False),
    sa.Index("files_by_use", "used", "name"),
)
totals = sa.Table("totals", tables, sa.Column("file_bytes", sa.BigInteger, nullable=False))
# Keys whose files are to be removed, unless something has claimed them again.
garbage = sa.Table("garbage", tables, sa.Column("key", TEXT, nullable=False))
settings = sa.Table("settings", tables, sa.Column("max_size", sa.BigInteger), sa.Column("kv_dtype", TEXT))
# How many documents each tenant has had deleted, by which a server notices another process's deletes.
deletions = sa.Table(
    "deletions",
    tables,
    sa.Column("tenant", TEXT, primary_key=True),
    sa.Column("number", sa.BigInteger, nullable=False),
)
