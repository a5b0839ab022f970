"""What `kvblend store` does to a cluster's store. The replicas look after their own disks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from storage.catalog.upkeep import Damage, count_documents, keys_of, users_of
from storage.cluster.catalog import SharedCatalog
from storage.cluster.copies import forget_lost_disks
from storage.cluster.disk_tier import UNCLAIMED_FOR
from storage.db.schema import garbage
from storage.errors import DamagedSegmentError, writing_to_disk
from storage.kv.references import let_go, unused
from storage.kv.segment_format import check_file


def stats(catalog: SharedCatalog, tenant: str | None) -> dict[str, Any]:
    without_kv, files, size = keys_of(catalog, tenant), 0, 0
    for page in catalog.objects.pages():
        without_kv -= {one.key for one in page}
        files, size = files + len(page), size + sum(one.size for one in page)
    return count_documents(catalog, tenant) | {"segments_without_kv": len(without_kv), "files": files, "kv_bytes": size}


def verify(
    catalog: SharedCatalog, tenant: str | None, track: Callable[[Sequence[str]], Iterable[str]]
) -> Iterator[Damage]:
    """Downloads every object that a document uses."""
    for key in track(sorted(keys_of(catalog, tenant))):
        if (problem := _problem_of(catalog, key)) and (users := users_of(catalog, key)):
            yield Damage(key, problem, users)


def _problem_of(catalog: SharedCatalog, key: str) -> str | None:
    if (content := catalog.objects.get(key)) is None:
        return "is missing"
    with writing_to_disk():
        (path := catalog.disk.root / "checked").write_bytes(content)
    try:
        check_file(path, key)
    except DamagedSegmentError as error:
        return error.reason
    return None


def collect_garbage(catalog: SharedCatalog, tenant: str | None = None) -> dict[str, int]:
    """Removes the objects of calls that never finished. They belong to no tenant, so a tenant's `gc` leaves them."""
    catalog.tidy(after_crash=True)
    spared, sizes = datetime.now(UTC) - UNCLAIMED_FOR, list[int]()
    for page in catalog.objects.pages() if tenant is None else ():
        old = {one.key: one.size for one in page if one.written < spared}
        with catalog.database.writing() as connection:
            let_go(connection, free := unused(connection, old))
        catalog.disk.sweep(free)
        with catalog.database.transaction() as connection:
            left = set(connection.scalars(sa.select(garbage.c.key)))
        sizes += [old[key] for key in free - left]
    with catalog.database.writing() as connection:
        forget_lost_disks(connection)
    return {"removed_files": len(sizes), "freed_bytes": sum(sizes)}


def remove_damaged(catalog: SharedCatalog, tenant: str | None, track: Callable[[Sequence[str]], Iterable[str]]) -> None:
    """A rebuild takes any object that is there for sound."""
    for damage in verify(catalog, tenant, track):
        catalog.objects.delete([damage.file])
