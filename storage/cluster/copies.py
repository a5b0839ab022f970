"""The catalog's record of which disk has which segment. Requests are routed by it, and deletes reach disks by it."""

from collections import defaultdict
from collections.abc import Collection
from datetime import timedelta

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from storage.cluster.schema import copies, disks
from storage.db.database import Database
from storage.kv.references import in_parts

_LATELY = timedelta(minutes=1)
_FORGOTTEN_AFTER = timedelta(days=7)
_IS_DUE = copies.c.due <= sa.func.now()


class Copies:
    """Those on one disk."""

    def __init__(self, database: Database, disk: str, replica: str) -> None:
        self._database, self._disk, self._replica = database, disk, replica

    def check_in(self) -> bool:
        """Whether the catalog knew this disk already."""
        row = {"replica": self._replica, "seen": sa.func.now()}
        with self._database.transaction() as connection:
            known = bool(connection.execute(disks.update().filter_by(id=self._disk).values(row)).rowcount)
            if not known:
                connection.execute(insert(disks).values(id=self._disk, **row).on_conflict_do_nothing())
        return known

    def add(self, keys: Collection[str], due_in: timedelta) -> None:
        due = sa.func.now() + due_in
        for some in in_parts(keys):
            new = insert(copies).values([{"key": key, "disk": self._disk, "due": due} for key in some])
            with self._database.transaction() as connection:
                connection.execute(new.on_conflict_do_update(copies.primary_key, set_={"due": due}))

    def drop(self, keys: Collection[str]) -> None:
        for some in in_parts(keys):
            with self._database.transaction() as connection:
                connection.execute(copies.delete().filter_by(disk=self._disk).where(copies.c.key.in_(some)))

    def due(self) -> list[str]:
        with self._database.transaction() as connection:
            return list(connection.scalars(sa.select(copies.c.key).filter_by(disk=self._disk).where(_IS_DUE)))

    def confirm(self, keys: Collection[str]) -> None:
        for some in in_parts(keys):
            own = copies.update().filter_by(disk=self._disk).where(copies.c.key.in_(some))
            with self._database.transaction() as connection:
                connection.execute(own.values(due=None))


def make_due(connection: sa.Connection, keys: Collection[str]) -> None:
    """On every disk."""
    for some in in_parts(keys):
        connection.execute(copies.update().where(copies.c.key.in_(some)).values(due=sa.func.now()))


def holders(connection: sa.Connection, keys: Collection[str]) -> dict[str, set[str]]:
    """Which of the keys each replica has."""
    found = defaultdict(set)
    for some in in_parts(keys):
        query = sa.select(disks.c.replica, copies.c.key).join(copies, copies.c.disk == disks.c.id)
        for replica, key in connection.execute(query.where(copies.c.key.in_(some))):
            found[replica].add(key)
    return dict(found)


def any_due(connection: sa.Connection) -> bool:
    """On a disk that has been heard of lately."""
    live = sa.select(disks.c.id).where(disks.c.seen > sa.func.now() - _LATELY)
    return bool(connection.scalar(sa.select(sa.exists().where(_IS_DUE, copies.c.disk.in_(live)))))


def forget_lost_disks(connection: sa.Connection) -> None:
    """One that comes back after all lists its files anew."""
    lost = disks.delete().where(disks.c.seen < sa.func.now() - _FORGOTTEN_AFTER).returning(disks.c.id)
    for disk in connection.scalars(lost).all():
        connection.execute(copies.delete().filter_by(disk=disk))
