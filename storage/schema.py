"""The catalog's tables."""

import sqlalchemy as sa

FORMAT = 2

tables = sa.MetaData()
store_format = sa.Table("store_format", tables, sa.Column("version", sa.Integer, primary_key=True))
documents = sa.Table(
    "documents",
    tables,
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("collection", sa.Text, nullable=False),
    sa.Column("id", sa.Text, nullable=False),
    sa.Column("title", sa.Text),
    sa.Column("metadata", sa.JSON, nullable=False),
    sa.Column("text", sa.Text, nullable=False),
    sa.Column("source", sa.Text),
    sa.UniqueConstraint("tenant", "collection", "id", name="documents_by_id"),
)
# The KV that a document uses: one set of rows for each model, recipe and salt that it was precomputed under.
segments = sa.Table(
    "segments",
    tables,
    sa.Column("document", sa.ForeignKey("documents.number"), primary_key=True),
    sa.Column("key", sa.Text, primary_key=True, index=True),
)
# Segments' texts: a document's as it was cut last, or with no document, one that was learned from traffic.
passages = sa.Table(
    "passages",
    tables,
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("document", sa.ForeignKey("documents.number"), index=True),
    sa.Column("space", sa.BigInteger, nullable=False),
    sa.Column("shelf", sa.BigInteger),
    sa.Column("tokens", sa.Integer, nullable=False),
    sa.Column("terms", sa.Integer, nullable=False),
    sa.Column("opening", sa.Text),
    sa.Column("text", sa.Text, nullable=False),
    sa.Index("passages_by_shelf", "shelf", "terms"),
    sqlite_autoincrement=True,  # a number is never used again, so a stray index row cannot point at another's text
)
anchors = sa.Table(
    "anchors",
    tables,
    sa.Column("space", sa.BigInteger, primary_key=True),
    sa.Column("hash", sa.BigInteger, primary_key=True),
    sa.Column("passage", sa.Integer, primary_key=True),
    sa.Column("position", sa.Integer, nullable=False),
    sqlite_with_rowid=False,
)
postings = sa.Table(
    "postings",
    tables,
    sa.Column("shelf", sa.BigInteger, primary_key=True),
    sa.Column("term", sa.Text, primary_key=True),
    sa.Column("passage", sa.Integer, primary_key=True),
    sa.Column("occurrences", sa.Integer, nullable=False),
    sqlite_with_rowid=False,
)
# KV made from traffic: for a passage of its own, or for a document that was stored under another salt or model.
learned = sa.Table(
    "learned",
    tables,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("passage", sa.ForeignKey("passages.number")),
    sa.Column("document", sa.ForeignKey("documents.number"), index=True),
    sa.Column("size", sa.BigInteger, nullable=False),
    sa.Column("used", sa.Float, nullable=False, index=True),
)
jobs = sa.Table(
    "jobs",
    tables,
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("id", sa.Text, nullable=False, unique=True),
    sa.Column("tenant", sa.Text, nullable=False, index=True),
    sa.Column("salt", sa.Text, nullable=False),
    sa.Column("collection", sa.Text, nullable=False),
    sa.Column("status", sa.Text, nullable=False, index=True),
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
    sa.Column("id", sa.Text, nullable=False),
    sa.Column("error", sa.Text),
)
# The ledger: a row for each file on disk, and their sum.
files = sa.Table(
    "files",
    tables,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("size", sa.BigInteger, nullable=False),
    sa.Column("used", sa.Float, nullable=False),
    sa.Index("files_by_use", "used", "name"),
)
totals = sa.Table("totals", tables, sa.Column("file_bytes", sa.BigInteger, nullable=False))
# Keys whose files are to be removed, unless something has claimed them again.
garbage = sa.Table("garbage", tables, sa.Column("key", sa.Text, nullable=False))
settings = sa.Table("settings", tables, sa.Column("max_size", sa.BigInteger), sa.Column("kv_dtype", sa.Text))
# How many documents each tenant has had deleted, by which a server notices another process's deletes.
deletions = sa.Table(
    "deletions",
    tables,
    sa.Column("tenant", sa.Text, primary_key=True),
    sa.Column("number", sa.BigInteger, nullable=False),
)
