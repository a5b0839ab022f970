"""Makes the anchors anew, from folded text."""

import sqlalchemy as sa
from alembic import op

from storage.search.anchors import anchors_of

revision = "3"
down_revision = "2"

_PASSAGES_A_TURN = 1000
_NEXT = sa.text("SELECT number, space, text FROM passages WHERE number > :after ORDER BY number LIMIT :count")


def upgrade() -> None:
    connection, after = op.get_bind(), -1
    marks = ", ".join(["?" if connection.dialect.name == "sqlite" else "%s"] * 4)
    op.execute("DELETE FROM anchors")
    while passages := connection.execute(_NEXT, {"after": after, "count": _PASSAGES_A_TURN}).all():
        rows = [
            (space, anchor, number, position)
            for number, space, text in passages
            for anchor, position in dict(reversed(anchors_of(text))).items()
        ]
        if rows:
            connection.exec_driver_sql(f"INSERT INTO anchors VALUES ({marks})", sorted(rows))
        after = passages[-1].number
