"""What `kvblend store` does to a store without a model. All of it is safe beside a running server."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from storage.catalog.catalog import Catalog
from storage.catalog.prefixes import keys_of_prefixes
from storage.db.schema import FORMAT, documents, files, learned, passages, segments
from storage.db.sqlite import CATALOG, SqliteDatabase
from storage.kv.disk_tier import ASIDE
from storage.kv.references import in_parts, unused

_GRACE_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Damage:
    file: str
    problem: str
    documents: list[dict[str, str]]
    """The tenant, collection and id of some that use it."""


def count_documents(catalog: Catalog, tenant: str | None) -> dict[str, Any]:
    own = _of(tenant)
    queries = {
        "documents": sa.select(sa.func.count()).select_from(documents).where(own),
        "pending_documents": sa.select(sa.func.count())
        .select_from(documents)
        .where(own, ~sa.exists().where(passages.c.document == documents.c.number)),
        "tokens": sa.select(sa.func.sum(passages.c.tokens)).join(documents).where(own),
        "segments": sa.select(sa.func.count(segments.c.key.distinct())).join(documents).where(own),
    }
    with catalog.database.transaction() as connection:
        counts = {name: connection.scalar(query) or 0 for name, query in queries.items()}
    return {"format": FORMAT, "kv_dtype": catalog.settings().kv_dtype, **counts}


def stats(catalog: Catalog, tenant: str | None) -> dict[str, Any]:
    """With a tenant, the documents, tokens and segments are its own. Files are always the whole store's."""
    sizes = {}
    for name, path in _on_disk(catalog).items():
        with suppress(FileNotFoundError):
            sizes[name] = path.stat().st_size
    with catalog.database.transaction() as connection:
        learned_keys = connection.scalars(sa.select(learned.c.key)).all()
        prefix_keys = keys_of_prefixes(connection)
    aside = sum(name.endswith(ASIDE) for name in sizes)
    return {
        **count_documents(catalog, tenant),
        "segments_without_kv": len(keys_of(catalog, tenant) - sizes.keys()),
        "files": len(sizes) - aside,
        "files_set_aside": aside,
        "learned_bytes": sum(sizes.get(key, 0) for key in learned_keys),
        "prefix_bytes": sum(sizes.get(key, 0) for key in prefix_keys),
        "kv_bytes": sum(sizes.values()),
        "max_store_bytes": catalog.settings().max_size,
        "catalog_bytes": catalog_bytes(catalog),
        "free_bytes": catalog.disk.headroom.free,
    }


def catalog_bytes(catalog: Catalog) -> int:
    """In the folder. A cluster's replica has only its ledger there."""
    total = 0
    for path in catalog.disk.root.glob(f"{CATALOG}*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def verify(catalog: Catalog, tenant: str | None, track: Callable[[Sequence[str]], Iterable[str]]) -> Iterator[Damage]:
    """Checks the catalog and reads every file, or a tenant's. An evicted segment is no damage."""
    disk = catalog.disk
    with catalog.database.transaction() as connection:
        faults = connection.scalars(sa.text("PRAGMA integrity_check")).all()
    yield from (Damage(CATALOG, fault, []) for fault in faults if fault != "ok")
    names = {name for name in _names(catalog) if not name.endswith(ASIDE)}
    if tenant is not None:
        names &= _files_of(catalog, tenant)
    for key in track(sorted(names)):
        if disk.damage(key):
            with catalog.database.writing() as connection:  # it may just have been evicted
                disk.settle()
                listed = connection.scalar(sa.select(sa.exists().where(files.c.name == key)))
                error = disk.damage(key) if listed or disk.has(key) else None
            if error:
                problem = error.reason if disk.has(key) else "is missing"
                yield Damage(str(disk.path(key).relative_to(disk.root)), problem, users_of(catalog, key))


def collect_garbage(catalog: Catalog, tenant: str | None = None) -> dict[str, int]:
    """Removes files that nothing uses or that were set aside, and corrects the ledger."""
    disk, removed, freed = catalog.disk, 0, 0
    disk.clear_incoming()
    disk.regain_headroom()
    names = sorted(_names(catalog))
    if tenant is not None:
        own = _files_of(catalog, tenant)
        names = [name for name in names if not name.endswith(ASIDE) or name.removesuffix(ASIDE) in own]
    for some in in_parts(names):
        with disk.changing(some):
            spared = float("inf") if disk.clear_incoming() else time.time() - _GRACE_SECONDS
            with catalog.database.transaction() as connection:
                free = unused(connection, some)
            for name in free:
                with suppress(FileNotFoundError):
                    if (stat := disk.path(name).stat()).st_mtime < spared or name.endswith(ASIDE):
                        disk.path(name).unlink()
                        removed, freed = removed + 1, freed + stat.st_size
    if isinstance(catalog.database, SqliteDatabase):
        catalog.database.compact()
    catalog.tidy(after_crash=True)
    return {"removed_files": removed, "freed_bytes": freed}


def _on_disk(catalog: Catalog) -> dict[str, Path]:
    root = catalog.disk.root
    aside = {path.name: path for path in root.glob(f"damaged/*{ASIDE}")}
    return {path.stem: path for path in root.glob("segments/*/*.safetensors")} | aside


def _names(catalog: Catalog) -> set[str]:
    """Of the files on disk, and of those in the ledger."""
    with catalog.database.transaction() as connection:
        return {*_on_disk(catalog), *connection.scalars(sa.select(files.c.name))}


def keys_of(catalog: Catalog, tenant: str | None) -> set[str]:
    with catalog.database.transaction() as connection:
        return set(connection.scalars(sa.select(segments.c.key).join(documents).where(_of(tenant))))


def _files_of(catalog: Catalog, tenant: str) -> set[str]:
    """Those of its documents and its saved prefixes."""
    with catalog.database.transaction() as connection:
        prefix_keys = keys_of_prefixes(connection, tenant)
    return keys_of(catalog, tenant) | prefix_keys


def users_of(catalog: Catalog, key: str) -> list[dict[str, str]]:
    users = sa.select(documents.c.tenant, documents.c.collection, documents.c.id).join(segments).filter_by(key=key)
    with catalog.database.transaction() as connection:
        return [dict(row) for row in connection.execute(users.limit(5)).mappings()]


def _of(tenant: str | None) -> sa.ColumnElement[bool]:
    return sa.true() if tenant is None else documents.c.tenant == tenant
