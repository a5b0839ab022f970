"""The catalog's account of the files on disk, so that no process has to list them to know their size."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import sqlalchemy as sa

from storage.db.schema import files, totals

_PAGE = 256


@dataclass(frozen=True)
class Owner:
    """Whose KV a file holds. `tenant` is a hash of the name."""

    tenant: int | None = None
    expendable: bool = False
    """Such KV, as what was learned from prompts, is evicted first, and never evicts any other."""


NOBODY = Owner()


def bytes_used(connection: sa.Connection, tenant: int | None = None) -> int:
    own = sa.select(sa.func.sum(files.c.size)).filter_by(owner=tenant)
    return int(connection.scalar(sa.select(totals.c.file_bytes) if tenant is None else own) or 0)


def tenants_over(connection: sa.Connection, cap: int) -> list[int]:
    tenants = sa.select(files.c.owner).where(files.c.owner.is_not(None)).group_by(files.c.owner)
    return list(connection.scalars(tenants.having(sa.func.sum(files.c.size) > cap)))


def record(connection: sa.Connection, sizes: Mapping[str, int | None], used: float) -> None:
    """A size of None stands for a file that is gone. `used` is for those that are new to the ledger."""
    for name, size in sizes.items():
        old = connection.scalar(sa.select(files.c.size).filter_by(name=name))
        if size is None:
            connection.execute(files.delete().filter_by(name=name))
        elif old is None:
            connection.execute(files.insert(), {"name": name, "size": size, "used": used})
        else:
            connection.execute(files.update().filter_by(name=name).values(size=size))
        if growth := (size or 0) - (old or 0):
            connection.execute(totals.update().values(file_bytes=totals.c.file_bytes + growth))


def touch(connection: sa.Connection, uses: Mapping[str, float]) -> None:
    if uses:
        update = files.update().where(files.c.name == sa.bindparam("file")).values(used=sa.bindparam("at"))
        connection.execute(update, [{"file": name, "at": at} for name, at in uses.items()])


def assign(connection: sa.Connection, owners: Mapping[str, Owner]) -> None:
    for name, owner in owners.items():
        values = {"owner": owner.tenant, "priority": int(not owner.expendable)}
        connection.execute(files.update().filter_by(name=name).values(values))


def oldest(connection: sa.Connection, of: Owner = NOBODY) -> Iterator[tuple[str, int]]:
    """Names and sizes in the order of eviction. `of` narrows them to a tenant's, to the expendable ones, or both."""
    order, own = (files.c.priority, files.c.used, files.c.name), sa.select(files)
    own = own if of.tenant is None else own.filter_by(owner=of.tenant)
    first = query = (own.filter_by(priority=0) if of.expendable else own).order_by(*order).limit(_PAGE)
    while rows := connection.execute(query).all():
        yield from ((row.name, row.size) for row in rows)
        query = first.where(sa.tuple_(*order) > (rows[-1].priority, rows[-1].used, rows[-1].name))
