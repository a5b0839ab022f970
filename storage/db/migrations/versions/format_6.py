"""Records each document's source and since when it has its text, and the bounds of the key that sent a job.

It stores documents' cuts, which today's rules may not make, and gives passages their subject.
"""

import time

import sqlalchemy as sa
from alembic import op

from storage.db.schema import TEXT

revision = "6"
down_revision = "5"


def upgrade() -> None:
    _add_origins()
    _date_texts()
    op.add_column("jobs", sa.Column("bounds", sa.BigInteger))
    op.add_column("passages", sa.Column("subject", TEXT))
    _store_cuts()


def _store_cuts() -> None:
    """A text of one segment is still one, unless its markup now gives it other headings."""
    texts = (sa.column(name, TEXT) for name in ("title", "text", "source"))
    documents = sa.table("documents", sa.column("number"), sa.column("cuts", sa.JSON), *texts)
    passages = sa.table("passages", sa.column("number"), sa.column("document"), sa.column("text", TEXT))
    connection = op.get_bind()
    owners = sa.select(passages.c.document).where(passages.c.document.is_not(None)).group_by(passages.c.document)
    endings = [sa.func.lower(documents.c.source).like(f"%.{ending}") for ending in ("rst", "adoc", "asciidoc", "org")]
    with_markup = sa.select(documents.c.number).where(sa.or_(*endings, documents.c.text.like("%<!--%")))
    for number in connection.scalars(sa.union(owners.having(sa.func.count() > 1), with_markup)).all():
        row = connection.execute(sa.select(documents).filter_by(number=number)).one()
        if row.cuts:
            continue
        body = f"{row.title}\n{row.text}" if row.title else row.text
        own = sa.select(passages.c.text).filter_by(document=number).order_by(passages.c.number)
        cuts, end = [], 0
        for passage in connection.scalars(own).all():
            start = body.find(passage, end)
            end = start + len(passage)
            cuts.append((start, end))
        if cuts and all(start >= 0 for start, _ in cuts):
            connection.execute(documents.update().filter_by(number=number).values(cuts=cuts))


def _add_origins() -> None:
    op.add_column("documents", sa.Column("origin", TEXT))
    documents = sa.table("documents", sa.column("number"), *(sa.column(n, TEXT) for n in ("id", "source", "origin")))
    connection = op.get_bind()
    with_source = sa.select(*documents.c["number", "id", "source"]).where(documents.c.source.is_not(None))
    changes = [{"row": row.number, "found": _origin(row.id, row.source)} for row in connection.execute(with_source)]
    changes = [change for change in changes if change["found"] is not None]
    if changes:
        one = documents.update().where(documents.c.number == sa.bindparam("row"))
        connection.execute(one.values(origin=sa.bindparam("found", type_=TEXT)), changes)


def _origin(name: str, source: str) -> str | None:
    """A sync recorded an absolute path and an upload a file's name, but any client could send a `source` too.

    Only a table's rows have ids that do not end in their file's name. Any other such document came over the API.
    """
    file_name = source.rpartition("/")[2].replace("\\udc", "\\x")  # an id spells a stray byte in the second way
    has_rows = source.lower().endswith((".csv", ".tsv", ".tab", ".json", ".jsonl", ".ndjson"))
    if source.startswith("/"):
        return source if has_rows or (file_name and name.endswith(file_name)) else None
    if has_rows or name.lstrip("/") == source:
        escaped = source.replace("%", "%25").replace("/", "%2F")
        return f"source:{escaped}/{source}"
    return None


def _date_texts() -> None:
    op.add_column("documents", sa.Column("since", sa.BigInteger, nullable=False, server_default="0"))
    op.add_column("deletions", sa.Column("of_learned", sa.BigInteger, nullable=False, server_default="0"))
    op.execute(f"UPDATE learned SET used = {time.time()}")  # its week unused begins now, so its KV stays a hit
