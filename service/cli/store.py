"""`kvblend store`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any

import typer

from blender.settings import DEFAULT_MODEL, ModelSettings
from service.cli import options
from service.cli.options import option, printable
from service.settings import ServerSettings
from storage.cluster.address import ClusterAddress
from storage.errors import UserError
from storage.keys import Scope

if TYPE_CHECKING:
    from storage.catalog.catalog import Catalog

Tenant = Annotated[str | None, options.name("--tenant", "Only this tenant's documents. The default is everyone's.")]


def commands() -> typer.Typer:
    group = typer.Typer(help="Look after a store. A server may be using it meanwhile.")
    for command in (stats, verify, gc, rebuild, backup, restore):
        group.command()(command)
    return group


@contextmanager
def _opened(context: typer.Context) -> Iterator[tuple["Catalog", ModuleType, bool]]:
    """The store, the module that looks after its kind, and whether it is a cluster's."""
    from service.ingestion.stores import open_store

    shared = isinstance(store := options.store_of(context), ClusterAddress)
    with closing(open_store(store, create=False)) as catalog:
        yield catalog, import_module("storage.cluster.upkeep" if shared else "storage.catalog.upkeep"), shared


def _verifying(keys: Sequence[str]) -> Iterator[str]:
    from service.progress import progress

    return progress(keys, "Verifying", "files")


def _show(figures: Mapping[str, Any], as_json: bool) -> None:
    from rich.filesize import decimal

    def line(name: str, value: Any) -> str:
        shown = "none" if value is None else decimal(value) if name.endswith("_bytes") else value
        return f"{name.replace('_bytes', '_size').replace('_', ' '):20} {shown}"

    print(json.dumps(figures) if as_json else "\n".join(line(*figure) for figure in figures.items()))


def stats(
    context: typer.Context,
    *,
    store: options.Store = ServerSettings.store,
    catalog: options.CatalogUrl = None,
    object_store: options.ObjectStore = None,
    tenant: Tenant = None,
    as_json: options.Json = False,
) -> None:
    """Count the documents, segments and bytes."""

    with _opened(context) as (opened, upkeep, _):
        _show(upkeep.stats(opened, tenant), as_json)


def verify(
    context: typer.Context,
    *,
    store: options.Store = ServerSettings.store,
    catalog: options.CatalogUrl = None,
    object_store: options.ObjectStore = None,
    tenant: Tenant = None,
    as_json: options.Json = False,
) -> None:
    """Check the catalog and every file's checksums. The exit status is 1 if anything is damaged or missing."""

    with _opened(context) as (opened, upkeep, _):
        found = list(upkeep.verify(opened, tenant, _verifying))
    if as_json:
        print(json.dumps({"ok": not found, "damaged": [asdict(damage) for damage in found]}))
    else:
        for damage in found:
            users = "".join(f"\n  used by {user['id']!r} in {user['collection']!r}" for user in damage.documents)
            print(printable(f"{damage.file} {damage.problem}{users}"))
        print("`kvblend store rebuild` computes damaged KV again." if found else "The store is sound.")
    raise typer.Exit(1 if found else 0)


def gc(
    context: typer.Context,
    *,
    store: options.Store = ServerSettings.store,
    catalog: options.CatalogUrl = None,
    object_store: options.ObjectStore = None,
    tenant: Annotated[
        str | None, options.name("--tenant", "Of the files set aside, remove only this tenant's.")
    ] = None,
    max_store_size: options.MaxStoreSize = None,
    as_json: options.Json = False,
) -> None:
    """Remove files that nothing uses and those that were set aside, and evict down to the cap."""

    with _opened(context) as (opened, upkeep, shared):
        if max_store_size is not None and not shared:
            opened.settings(max_size=max_store_size)
        _show(upkeep.collect_garbage(opened, tenant), as_json)


def rebuild(
    context: typer.Context,
    *,
    store: options.Store = ServerSettings.store,
    catalog: options.CatalogUrl = None,
    object_store: options.ObjectStore = None,
    tenant: Tenant = None,
    collection: Annotated[str | None, options.name("--collection", "Only this one. The default is all.")] = None,
    cache_salt: options.CacheSalt = "",
    drop_others: Annotated[
        bool, option("--drop-others", "Remove the documents' KV for other models, dtypes and salts.")
    ] = False,
    max_store_size: options.MaxStoreSize = None,
    model: options.Model = DEFAULT_MODEL,
    quantization: options.Quantized = None,
    chat_template: options.ChatTemplate = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    kv_dtype: options.KvDtype = None,
    profile: options.ProfilePath = None,
    as_json: options.Json = False,
) -> None:
    """Compute the KV that is missing or damaged, or that another model or KV dtype needs, from the stored texts."""
    from service.ingestion.stores import apply_settings

    with _opened(context) as (opened, upkeep, shared):
        tenants = opened.tenants() if tenant is None else [tenant]
        if (tenant or collection) and not any(
            collection in (None, name) for t in tenants for name in opened.collections(t)
        ):
            raise UserError("The store has no documents of that tenant and collection.")
        from service.ingestion.batch import rebuilding
        from service.ingestion.batch.local import LocalTarget

        target = LocalTarget(
            opened,
            ModelSettings(model, device, dtype, kv_dtype, profile, None, quantization, chat_template),
            Scope(salt=cache_salt),
            "",
        )
        apply_settings(opened, target.writer.segment_keys.kv_dtype, None if shared else max_store_size)
        if shared:
            upkeep.remove_damaged(opened, tenant, _verifying)
        done = rebuilding.rebuild(target, tenant, collection, alone=drop_others)
        if kv_dtype and not (tenant or collection):
            opened.settings(kv_dtype=kv_dtype)
    _show(done, as_json)


def backup(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="The file to write.", readable=False)],
    *,
    store: options.Store = ServerSettings.store,
    catalog: options.CatalogUrl = None,
    object_store: options.ObjectStore = None,
    as_json: options.Json = False,
) -> None:
    """Write a consistent copy of everything but the KV to a file."""
    from storage.catalog.backup import back_up

    _show(back_up(_folder(context, "pg_dump"), file), as_json)


def restore(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="A file from `store backup`.", readable=False)],
    *,
    store: options.Store = ServerSettings.store,
    catalog: options.CatalogUrl = None,
    object_store: options.ObjectStore = None,
    as_json: options.Json = False,
) -> None:
    """Make a new store from a backup. A server on it computes the KV again in the background."""
    from storage.catalog import backup

    _show(backup.restore(file, _folder(context, "pg_restore, and then `kvblend store rebuild`")), as_json)


def _folder(context: typer.Context, for_a_cluster: str) -> Path:
    if isinstance(store := options.store_of(context), ClusterAddress):
        raise UserError(f"This is for a folder's store. For a cluster's, use {for_a_cluster}.")
    return store
