"""Records which source each document belongs to, and the bounds of the key that sent a job."""

import sqlalchemy as sa
from alembic import op

from storage.db.schema import TEXT

revision = "6"
down_revision = "5"


def upgrade() -> None:
    _add_origins()
    op.add_column("jobs", sa.Column("bounds", sa.BigInteger))


def _add_origins() -> None:
    op.add_column("documents", sa.Column("origin", TEXT))
