"""The catalog's account of the files on disk, so that no process has to list them to know their size."""

from collections.abc import Iterator, Mapping

import sqlalchemy as sa

from storage.db.schema import files, totals

_PAGE = 256


def bytes_used(connection: sa.Connection) -> int:
    return int(connection.execute(sa.select(totals.c.file_bytes)).scalar_one())


def record(connection: sa.Connection, sizes: Mapping[str, int | None], used: float) -> None:
    """A size of None stands for a file that is gone. `used` is for those that are new to the ledger."""
    for name, size in sizes.items():
        old = connection.execute(files.delete().filter_by(name=name).returning(files.c.size, files.c.used)).first()
        if size is not None:
            connection.execute(files.insert(), {"name": name, "size": size, "used": old.used if old else used})
        if growth := (size or 0) - (old.size if old else 0):
            connection.execute(totals.update().values(file_bytes=totals.c.file_bytes + growth))


def touch(connection: sa.Connection, uses: Mapping[str, float]) -> None:
    if uses:
        update = files.update().where(files.c.name == sa.bindparam("file")).values(used=sa.bindparam("at"))
        connection.execute(update, [{"file": name, "at": at} for name, at in uses.items()])


def oldest(connection: sa.Connection) -> Iterator[tuple[str, int]]:
    """Names and sizes, the least lately used first."""
    order = (files.c.used, files.c.name)
    first = query = sa.select(files).order_by(*order).limit(_PAGE)
    while rows := connection.execute(query).all():
        yield from ((row.name, row.size) for row in rows)
        query = first.where(sa.tuple_(*order) > (rows[-1].used, rows[-1].name))
