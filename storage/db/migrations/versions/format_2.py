"""Adds the ledger of files, the store's settings, and documents' sources."""

import sqlalchemy as sa
from alembic import context, op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.add_column("documents", sa.Column("source", sa.Text))
    op.create_table("garbage", sa.Column("key", sa.Text, nullable=False))
    op.create_table(
        "deletions", sa.Column("tenant", sa.Text, primary_key=True), sa.Column("number", sa.BigInteger, nullable=False)
    )
    files = op.create_table(
        "files",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("used", sa.Float, nullable=False),
    )
    op.create_index("files_by_use", "files", ["used", "name"])
    found = {path.stem: path.stat() for path in context.config.attributes["root"].glob("segments/*/*.safetensors")}
    op.bulk_insert(files, [{"name": key, "size": stat.st_size, "used": stat.st_mtime} for key, stat in found.items()])
    totals = op.create_table("totals", sa.Column("file_bytes", sa.BigInteger, nullable=False))
    op.bulk_insert(totals, [{"file_bytes": sum(stat.st_size for stat in found.values())}])
    # Format 1 had no cap, and float16 by default. Today's defaults would evict its KV or turn it into misses.
    settings = op.create_table("settings", sa.Column("max_size", sa.BigInteger), sa.Column("kv_dtype", sa.Text))
    op.bulk_insert(settings, [{"max_size": None, "kv_dtype": "float16"}])
