"""Adds what search needs (stems, places, vectors, metadata), and the owners of files and learned text."""

import time

import sqlalchemy as sa
from alembic import op

from storage.db.schema import NUMBER, SIGNS, TEXT
from storage.keys import place_of

revision = "4"
down_revision = "3"


def upgrade() -> None:
    _add_columns()
    _add_tables()
    connection = op.get_bind()
    op.execute("UPDATE files SET priority = 0 WHERE name IN (SELECT key FROM learned) OR name LIKE '%.damaged'")
    op.execute(f"UPDATE jobs SET finished = {int(time.time())} WHERE status NOT IN ('queued', 'running')")
    for tenant in connection.scalars(sa.text("SELECT DISTINCT tenant FROM documents").columns(tenant=TEXT)).all():
        own = "SELECT number FROM documents WHERE tenant = :tenant"
        used = " UNION ".join(f"SELECT key FROM {one} WHERE document IN ({own})" for one in ("segments", "learned"))
        update = sa.text(f"UPDATE files SET owner = :owner WHERE name IN ({used})")
        connection.execute(update.bindparams(sa.bindparam("tenant", tenant, TEXT), owner=place_of(tenant)))


def _add_columns() -> None:
    for table, *columns in (
        (
            "documents",
            sa.Column("own_title", TEXT),
            sa.Column("page_starts", sa.JSON),
            sa.Column("cutting", sa.Integer, nullable=False, server_default="1"),
            sa.Column("salt", TEXT, nullable=False, server_default=""),
        ),
        (
            "passages",
            sa.Column("start", sa.Integer, nullable=False, server_default="0"),
            sa.Column("heading", TEXT),
            sa.Column("page", sa.Integer),
        ),
        ("learned", sa.Column("owner", sa.BigInteger)),
        ("jobs", sa.Column("finished", sa.BigInteger)),
        ("job_documents", sa.Column("attempts", sa.Integer, nullable=False, server_default="0")),
        (
            "files",
            sa.Column("owner", sa.BigInteger),
            sa.Column("priority", sa.Integer, nullable=False, server_default="1"),
        ),
        ("settings", sa.Column("max_tenant_size", sa.BigInteger)),
    ):
        for column in columns:
            op.add_column(str(table), column)  # type: ignore[arg-type]
    op.drop_index("files_by_use", "files")
    op.create_index("files_by_use", "files", ["priority", "used", "name"])
    op.create_index("files_by_owner", "files", ["owner", "size"])
    op.create_index("ix_jobs_finished", "jobs", ["finished"])


def _add_tables() -> None:
    op.drop_table("postings")
    op.create_table(
        "postings",
        sa.Column("term", sa.BigInteger, primary_key=True),
        sa.Column("passage", NUMBER, primary_key=True),
        sa.Column("occurrences", sa.Integer, nullable=False),
        sa.Column("length", sa.Integer, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "vectors",
        sa.Column("passage", NUMBER, primary_key=True),
        sa.Column("model", sa.BigInteger, primary_key=True),
        sa.Column("part", sa.Integer, primary_key=True),
        sa.Column("shelf", sa.BigInteger, nullable=False),
        sa.Column("signs", SIGNS, nullable=False),
        sa.Column("levels", sa.LargeBinary, nullable=False),
    )
    op.create_index("vectors_by_shelf", "vectors", ["shelf", "model", "passage", "signs"])
    op.create_table(
        "attributes",
        sa.Column("field", sa.BigInteger, primary_key=True),
        sa.Column("value", TEXT, primary_key=True),
        sa.Column("document", NUMBER, primary_key=True),
        sqlite_with_rowid=False,
    )
    op.create_index("ix_attributes_document", "attributes", ["document"])
