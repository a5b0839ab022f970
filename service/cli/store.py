"""`kvblend store`."""

import json
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict
from typing import Annotated, Any

import typer

from blender.settings import DEFAULT_MODEL, ModelSettings
from service.cli import options
from service.cli.options import option, printable
from service.settings import ServerSettings
from storage.errors import UserError
from storage.keys import Scope

Tenant = Annotated[str | None, options.name("--tenant", "Only this tenant's documents. The default is everyone's.")]


def commands() -> typer.Typer:
    group = typer.Typer(help="Look after a store. A server may be using it meanwhile.")
    for command in (stats, verify, gc, rebuild):
        group.command()(command)
    return group


def _show(figures: Mapping[str, Any], as_json: bool) -> None:
    from rich.filesize import decimal

    def line(name: str, value: Any) -> str:
        shown = "none" if value is None else decimal(value) if name.endswith("_bytes") else value
        return f"{name.replace('_bytes', '_size').replace('_', ' '):20} {shown}"

    print(json.dumps(figures) if as_json else "\n".join(line(*figure) for figure in figures.items()))


def stats(store: options.Store = ServerSettings.store, tenant: Tenant = None, as_json: options.Json = False) -> None:
    """Count the documents, segments and bytes."""
    from service.stores import existing_store
    from storage import upkeep

    with closing(existing_store(store)) as catalog:
        _show(upkeep.stats(catalog, tenant), as_json)


def verify(store: options.Store = ServerSettings.store, tenant: Tenant = None, as_json: options.Json = False) -> None:
    """Check the catalog and every file's checksums. The exit status is 1 if anything is damaged or missing."""
    from service.progress import progress
    from service.stores import existing_store
    from storage import upkeep

    with closing(existing_store(store)) as catalog:
        found = list(upkeep.verify(catalog, tenant, lambda keys: progress(keys, "Verifying", "files")))
    if as_json:
        print(json.dumps({"ok": not found, "damaged": [asdict(damage) for damage in found]}))
    else:
        for damage in found:
            users = "".join(f"\n  used by {user['id']!r} in {user['collection']!r}" for user in damage.documents)
            print(printable(f"{damage.file} {damage.problem}{users}"))
        print("`kvblend store rebuild` computes damaged KV again." if found else "The store is sound.")
    raise typer.Exit(1 if found else 0)


def gc(
    store: options.Store = ServerSettings.store,
    tenant: Annotated[
        str | None, options.name("--tenant", "Of the files set aside, remove only this tenant's.")
    ] = None,
    max_store_size: options.MaxStoreSize = None,
    as_json: options.Json = False,
) -> None:
    """Remove files that nothing uses and those that were set aside, and evict down to the cap."""
    from service.stores import existing_store
    from storage import upkeep

    with closing(existing_store(store)) as catalog:
        if max_store_size is not None:
            catalog.settings(max_size=max_store_size)
        _show(upkeep.collect_garbage(catalog, tenant), as_json)


def rebuild(
    *,
    store: options.Store = ServerSettings.store,
    tenant: Tenant = None,
    collection: Annotated[str | None, options.name("--collection", "Only this one. The default is all.")] = None,
    cache_salt: options.CacheSalt = "",
    drop_others: Annotated[
        bool, option("--drop-others", "Remove the documents' KV for other models, dtypes and salts.")
    ] = False,
    max_store_size: options.MaxStoreSize = None,
    model: options.Model = DEFAULT_MODEL,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    kv_dtype: options.KvDtype = None,
    profile: options.ProfilePath = None,
    as_json: options.Json = False,
) -> None:
    """Compute the KV that is missing or damaged, or that another model or KV dtype needs, from the stored texts."""
    from service.stores import existing_store, take_up

    with closing(existing_store(store)) as catalog:
        tenants = catalog.tenants() if tenant is None else [tenant]
        if (tenant or collection) and not any(
            collection in (None, name) for t in tenants for name in catalog.collections(t)
        ):
            raise UserError("The store has no documents of that tenant and collection.")
        from service.batch import rebuilding
        from service.batch.local import LocalTarget

        target = LocalTarget(
            catalog, ModelSettings(model, device, dtype, kv_dtype, profile), Scope(salt=cache_salt), ""
        )
        take_up(catalog, target.shelf.addresses.kv_dtype, max_store_size)
        done = rebuilding.rebuild(target, tenant, collection, alone=drop_others)
        if kv_dtype and not (tenant or collection):
            catalog.settings(kv_dtype=kv_dtype)
    _show(done, as_json)
