"""Records which source each document belongs to."""

import sqlalchemy as sa
from alembic import op

from storage.db.schema import TEXT

revision = "6"
down_revision = "5"


def upgrade() -> None:
    _add_origins()


def _add_origins() -> None:
    op.add_column("documents", sa.Column("origin", TEXT))
