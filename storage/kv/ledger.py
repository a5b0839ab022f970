"""The catalog's account of the files on disk, so that no process has to list them to know their size."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import sqlalchemy as sa

from storage.db.schema import files, segments, totals
from storage.kv.heat import NEVER_USED, added, heats_of
from storage.kv.references import in_parts

_PAGE = 256
_UNUSED, _EXPENDABLE, _STORED = -1, 0, 1  # the first is for KV that was filled in because there was room


@dataclass(frozen=True)
class Owner:
    """Whose KV a file holds. `tenant` is a hash of the name."""

    tenant: int | None = None
    expendable: bool = False
    """Such KV, as what was learned from prompts, is evicted first, and never evicts any other."""
    heat: float | None = None
    """Writing it evicts only what is colder. Without one it may evict anything, and counts as used once."""

    @property
    def priority(self) -> int:
        return _UNUSED if self.heat == NEVER_USED else _EXPENDABLE if self.expendable else _STORED


NOBODY = Owner()


def bytes_used(connection: sa.Connection, tenant: int | None = None) -> int:
    own = sa.select(sa.func.sum(files.c.size)).filter_by(owner=tenant)
    return int(connection.scalar(sa.select(totals.c.file_bytes) if tenant is None else own) or 0)


def tenants_over(connection: sa.Connection, cap: int) -> list[int]:
    tenants = sa.select(files.c.owner).where(files.c.owner.is_not(None)).group_by(files.c.owner)
    return list(connection.scalars(tenants.having(sa.func.sum(files.c.size) > cap)))


def listed(connection: sa.Connection, names: Collection[str]) -> set[str]:
    own = (sa.select(files.c.name).where(files.c.name.in_(some)) for some in in_parts(names))
    return {name for query in own for name in connection.scalars(query)}


def record(connection: sa.Connection, sizes: Mapping[str, int | None]) -> None:
    """A size of None stands for a file that is gone."""
    for name, size in sizes.items():
        old = connection.scalar(sa.select(files.c.size).filter_by(name=name))
        if size is None:
            connection.execute(files.delete().filter_by(name=name))
        elif old is None:
            connection.execute(files.insert(), {"name": name, "size": size, "used": NEVER_USED})
        else:
            connection.execute(files.update().filter_by(name=name).values(size=size))
        if growth := (size or 0) - (old or 0):
            connection.execute(totals.update().values(file_bytes=totals.c.file_bytes + growth))


def count_uses(connection: sa.Connection, uses: Mapping[str, float]) -> None:
    """`uses` has the heat that each has gained. A document's segment keeps its heat when it loses its file."""
    known = heats_of(connection, uses)
    for name, gained in uses.items():
        own = files.update().filter_by(name=name)
        before = known[name] if name in known else connection.scalar(sa.select(files.c.used).filter_by(name=name))
        if before is not None:
            connection.execute(segments.update().filter_by(key=name).values(heat=(heat := added(before, gained))))
            priority = sa.case((files.c.priority == _UNUSED, _STORED), else_=files.c.priority)
            connection.execute(own.values(used=heat, priority=priority))


def assign(connection: sa.Connection, owners: Mapping[str, Owner]) -> None:
    """A file is no colder for being written again."""
    for name, owner in owners.items():
        if old := connection.execute(sa.select(files).filter_by(name=name)).first():
            heat = max(old.used, owner.heat or NEVER_USED)
            values = {"owner": owner.tenant, "priority": replace(owner, heat=heat).priority, "used": heat}
            connection.execute(files.update().filter_by(name=name).values(values))


def coldest(connection: sa.Connection, of: Owner = NOBODY) -> Iterator[tuple[str, int]]:
    """Names and sizes in the order of eviction. `of` narrows them to a tenant's, and to what it may evict."""
    own = sa.select(files) if of.tenant is None else sa.select(files).filter_by(owner=of.tenant)
    own = own if of.heat is None else own.where(files.c.used < of.heat)
    for priority in range(_UNUSED, (_EXPENDABLE if of.expendable else _STORED) + 1):
        first = query = own.filter_by(priority=priority).order_by(files.c.used, files.c.name).limit(_PAGE)
        while rows := connection.execute(query).all():
            yield from ((row.name, row.size) for row in rows)
            query = first.where(sa.tuple_(files.c.used, files.c.name) > (rows[-1].used, rows[-1].name))
