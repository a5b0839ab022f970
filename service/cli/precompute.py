"""`kvblend precompute`."""

import json
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from blender.settings import DEFAULT_MODEL, ModelSettings
from service.batch.target import Target
from service.cli import options
from service.cli.options import option, printable
from storage.errors import UserError
from storage.keys import Scope

_FOR_A_STORE = ("store", "model", "tenant", "max_store_size", "device", "dtype", "kv_dtype", "profile")
_FOR_A_SERVER = ("url", "api_key")


def precompute(
    context: typer.Context,
    paths: Annotated[list[Path], typer.Argument(help="Files and folders.", readable=False)],
    *,
    collection: Annotated[str, options.name("--collection", "The collection to fill.")] = "default",
    store: Annotated[Path | None, option("--store", "The store to write to. A server may be using it.")] = None,
    url: Annotated[str | None, option("--url", "The server to send the documents to.")] = None,
    api_key: Annotated[str | None, option("--api-key", "The server's API key.")] = None,
    tenant: Annotated[str, options.name("--tenant", "Whose documents these are.")] = Scope.tenant,
    cache_salt: options.CacheSalt = "",
    dry_run: Annotated[bool, option("--dry-run", "Estimate, and change nothing.")] = False,
    prune: Annotated[bool, option("--prune", "Delete documents whose files or rows have gone from the paths.")] = False,
    text_field: Annotated[str | None, option("--text-field", "The field or column with a row's text.")] = None,
    id_field: Annotated[str | None, option("--id-field", "The one with its id.")] = None,
    title_field: Annotated[str | None, option("--title-field", "The one with its title.")] = None,
    encoding: Annotated[str | None, option("--encoding", "The files' encoding, if it is not detected.")] = None,
    delimiter: Annotated[str | None, option("--delimiter", "The tables' delimiter, if it is not detected.")] = None,
    max_store_size: options.MaxStoreSize = None,
    model: options.Model = DEFAULT_MODEL,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    kv_dtype: options.KvDtype = None,
    profile: options.ProfilePath = None,
    as_json: options.Json = False,
) -> None:
    """Store the documents in files and folders, and precompute their KV. Run it again to resume or to update."""
    from service.batch.filling import Filling
    from service.corpus.reading import Fields, read_corpus

    remote = _goes_to_a_server(context)
    corpus = read_corpus(paths, Fields(text_field, id_field, title_field, encoding, delimiter))
    with ExitStack() as stack:
        target: Target
        if remote:
            from service.batch.remote import RemoteTarget
            from service.client import Client

            target = RemoteTarget(stack.enter_context(closing(Client(str(url), api_key))), collection, cache_salt)
        else:
            settings = ModelSettings(model, device, dtype, kv_dtype, profile)
            scope = Scope(tenant, cache_salt)
            target = _local(Path(str(store)), settings, scope, collection, max_store_size, stack, dry_run=dry_run)
        filling = Filling(target, lambda problem: print(printable(str(problem)), file=sys.stderr), dry_run=dry_run)
        filling.fill(corpus)
        if prune:
            filling.prune(paths)
    summary = asdict(filling.summary) | {"dry_run": dry_run}
    print(json.dumps(summary) if as_json else _describe(summary))
    if summary["errors"]:
        raise typer.Exit(1)
    if not summary["documents"] and not summary["pruned"]:
        raise UserError("The paths hold no documents of a kind that can be read.")


def _goes_to_a_server(context: typer.Context) -> bool:
    """An option on the command line wins over the environment, which may be a server's own."""

    def given(names: tuple[str, ...], source: str) -> list[str]:
        return [name for name in names if getattr(context.get_parameter_source(name), "name", "") == source]

    local, remote = given(_FOR_A_STORE, "COMMANDLINE"), given(_FOR_A_SERVER, "COMMANDLINE")
    if local and remote:
        flags = [f"--{names[0].replace('_', '-')}" for names in (local, remote)]
        raise UserError(f"{flags[0]} is for writing to a store and {flags[1]} for a server. Give one of them.")
    store, url = context.params["store"], context.params["url"]
    if (local and store) or (remote and url):
        return bool(remote)
    if local or remote or bool(store) == bool(url):
        raise UserError("Give --store DIR to write to a store, or --url URL to send to a server.")
    return bool(url)


def _local(
    store: Path,
    settings: ModelSettings,
    scope: Scope,
    collection: str,
    cap: int | None,
    stack: ExitStack,
    *,
    dry_run: bool,
) -> Target:
    from service.batch.local import LocalTarget
    from service.stores import take_up
    from storage.catalog import Catalog
    from storage.database import CATALOG

    if dry_run and not (store / CATALOG).exists():
        store = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    catalog = stack.enter_context(closing(Catalog(store)))
    target = LocalTarget(catalog, settings, scope, collection, cap)
    if not dry_run:
        take_up(catalog, target.shelf.addresses.kv_dtype, cap)
    return target


def _describe(summary: dict[str, Any]) -> str:
    from rich.filesize import decimal

    changed = summary["documents"] - summary["unchanged"] if summary["dry_run"] else summary["stored"]
    counts = {
        "to store" if summary["dry_run"] else "stored": changed,
        "unchanged": summary["unchanged"],
        "to prune" if summary["dry_run"] else "pruned": summary["pruned"],
        "failed": len(summary["errors"]),
        "files of other kinds skipped": summary["skipped_files"],
    }
    said = ", ".join(f"{count:,} {what}" for n, (what, count) in enumerate(counts.items()) if count or not n)
    size = decimal(summary["bytes_to_write"])
    return f"Documents: {said}. New KV: {summary['tokens_to_compute']:,} tokens, about {size}."
