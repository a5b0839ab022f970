"""Anchors are now of folded text. No table changes, and `catalog.reindexing` makes them anew."""

revision = "3"
down_revision = "2"


def upgrade() -> None:
    pass
