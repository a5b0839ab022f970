"""`kvblend precompute`."""

import json
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from blender.settings import DEFAULT_MODEL, ModelSettings
from service.cli import options
from service.cli.amounts import duration, text_size
from service.cli.options import option, printable
from service.ingestion.batch.target import Target
from service.ingestion.readers import ocr
from service.settings import DEFAULT_EMBEDDING_MODEL, EMBEDDING_HELP, RaySettings
from storage.cluster.address import ClusterAddress
from storage.errors import NoStoreError, UserError
from storage.keys import Scope

_FOR_RAY = ("ray_workers", "ray_address", "ray_cpus")
_FOR_THE_MODEL = ("model", "quantization", "chat_template", "device", "dtype", "kv_dtype", "profile", "embedding_model")
_FOR_A_STORE = ("store", "catalog", "object_store", "tenant", "max_store_size", "ray", *_FOR_RAY, *_FOR_THE_MODEL)
_FOR_A_SERVER = ("url", "api_key")
_SKIPPED_SHOWN = 20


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
    kv: Annotated[bool, option("--kv/--no-kv", "Compute the KV that fits. Without, it is left to demand.")] = True,
    watch: Annotated[bool, option("--watch", "Keep running, and sync the files that change.")] = False,
    gitignore: Annotated[bool, option("--gitignore/--no-gitignore", "Leave out what git ignores.")] = True,
    id_prefix: Annotated[str, option("--id-prefix", "Put this before each id, to keep folders apart.")] = "",
    source: Annotated[
        str | None, options.name("--source", "The folder's name, so that a sync from another path continues it.")
    ] = None,
    metadata: Annotated[
        list[str] | None, option("--metadata", "Add this to each document. May be repeated.", metavar="KEY=VALUE")
    ] = None,
    text_field: Annotated[str | None, option("--text-field", "The field or column with a row's text.")] = None,
    id_field: Annotated[str | None, option("--id-field", "The one with its id.")] = None,
    title_field: Annotated[str | None, option("--title-field", "The one with its title.")] = None,
    encoding: Annotated[str | None, option("--encoding", "The encoding of files that are not in Unicode.")] = None,
    delimiter: Annotated[str | None, option("--delimiter", "The tables' delimiter, if it is not detected.")] = None,
    max_store_size: options.MaxStoreSize = None,
    catalog: options.CatalogUrl = None,
    object_store: options.ObjectStore = None,
    ray: Annotated[bool, option("--ray", "Spread the work over Ray Data workers.")] = False,
    ray_workers: Annotated[
        int | None, option("--ray-workers", "The default is one for each GPU, or else each machine.", min=1)
    ] = None,
    ray_address: options.RayAddress = None,
    ray_cpus: options.RayCpus = None,
    model: options.Model = DEFAULT_MODEL,
    quantization: options.Quantized = None,
    chat_template: options.ChatTemplate = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    kv_dtype: options.KvDtype = None,
    profile: options.ProfilePath = None,
    embedding_model: Annotated[str, option("--embedding-model", EMBEDDING_HELP)] = DEFAULT_EMBEDDING_MODEL,
    as_json: options.Json = False,
) -> None:
    """Index the documents in files and folders, and compute the KV that fits. Run it again to resume or update."""
    from service.ingestion.batch.marks import marks_file
    from service.ingestion.batch.settings import SyncSettings
    from service.ingestion.batch.sync import Summary, Sync
    from service.ingestion.batch.watching import Watch
    from service.ingestion.readers.reading import Fields, Problem, read_corpus

    remote = _goes_to_a_server(context)
    if ray:
        options.need_cluster_extra("--ray", "ray")
    else:
        options.refuse(context, _FOR_RAY, "needs --ray")
    if dry_run:
        options.refuse(context, ["watch"], "changes the store, and --dry-run does not. Give one of them")
    if not kv:
        options.refuse(context, ["ray"], "computes KV, and --no-kv does not. Give one of them")
    if source is not None and len(paths) > 1:
        raise UserError("--source names one folder or file. Sync each path in a run of its own, under its own name.")
    fields = Fields(text_field, id_field, title_field, encoding, delimiter, id_prefix, _tags(metadata or []))
    read_corpus(paths, fields)  # a bad path or option shows before the model is loaded

    def report(problem: Problem) -> None:
        print(printable(str(problem)), file=sys.stderr)

    def show(summary: Summary) -> None:
        found = asdict(summary) | {"dry_run": dry_run}
        print(json.dumps(found) if as_json else _describe(found), flush=True)

    with ExitStack() as stack:
        target: Target
        spread = None
        if remote:
            from service.client import Client
            from service.ingestion.batch.remote import RemoteTarget

            client = stack.enter_context(closing(Client(str(url), api_key)))
            target = RemoteTarget(client, collection, cache_salt, outlasts_server=watch)
        else:
            settings = ModelSettings(model, device, dtype, kv_dtype, profile, None, quantization, chat_template)
            where = options.store_of(context)
            here = isinstance(where, Path)
            place = (settings, Scope(tenant, cache_salt), collection, max_store_size if here else None, embedding_model)
            target = _local(where, *place, stack, dry_run=dry_run)
            if ray:
                from service.cluster import batch

                opener = partial(_local, where.absolute() if isinstance(where, Path) else where, *place)
                spread = partial(
                    batch.spread, RaySettings(ray_workers, ray_address, ray_cpus), device, opener, here=here
                )
        marks = marks_file(paths, str(url if remote else store), tenant, collection, id_prefix)
        how = SyncSettings(paths, fields, source, gitignore, dry_run, prune, kv, spread, marks)
        if watch and not dry_run:
            Watch(target, how, report, show).run()
        sync = Sync(target, how, report)
        summary = sync.run(sync.files_to_read())
    show(summary)
    if summary.errors:
        raise typer.Exit(1)
    if not summary.documents and not summary.pruned:
        message = "The paths hold no documents of a kind that can be read."
        if not ocr.is_installed() and any(map(ocr.is_picture, summary.skipped)):
            message += f" Pictures need {ocr.EXTRA}"
        raise UserError(message)


def _tags(pairs: list[str]) -> dict[str, str]:
    tags: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals or not key or key != key.strip() or key.startswith("$") or not pair.isprintable():
            raise UserError(f"--metadata {pair!r:.100} is not KEY=VALUE, such as team=ops. A key cannot start with $.")
        if tags.setdefault(key, value) != value:
            raise UserError(f"--metadata gives {key!r:.100} two values. Give one of them.")
    return tags


def _goes_to_a_server(context: typer.Context) -> bool:
    """An option on the command line wins over the environment, which may be a server's own."""
    local, remote = options.given(context, _FOR_A_STORE), options.given(context, _FOR_A_SERVER)
    if local and remote:
        raise UserError(f"{local[0]} is for writing to a store and {remote[0]} for a server. Give one of them.")
    store, url = context.params["store"] or context.params["catalog"], context.params["url"]
    if (local and store) or (remote and url):
        return bool(remote)
    if local or remote or bool(store) == bool(url):
        raise UserError("Give --store DIR to write to a store, or --url URL to send to a server.")
    return bool(url)


def _local(
    store: Path | ClusterAddress,
    settings: ModelSettings,
    scope: Scope,
    collection: str,
    cap: int | None,
    embedding_model: str,
    stack: ExitStack,
    *,
    dry_run: bool = False,
) -> Target:
    from service.ingestion.batch.local import LocalTarget
    from service.ingestion.stores import apply_settings, open_store

    try:
        catalog = open_store(store, create=not dry_run)
    except NoStoreError:
        catalog = open_store(Path(stack.enter_context(tempfile.TemporaryDirectory())))
    stack.callback(catalog.close)
    target = LocalTarget(catalog, settings, scope, collection, cap, embedding_model)
    if not dry_run:
        apply_settings(catalog, target.writer.segment_keys.kv_dtype, cap)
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
    lines = [f"{'Would delete' if summary['dry_run'] else 'Deleted'} {name!r}" for name in summary["pruned_ids"]]
    lines += [f"Skipped {printable(name)}" for name in summary["skipped"][:_SKIPPED_SHOWN]]
    if not ocr.is_installed() and any(map(ocr.is_picture, summary["skipped"])):
        lines.append(f"Pictures of pages are read with {ocr.EXTRA}")
    new = f"{summary['tokens_to_compute']:,} tokens, about {decimal(summary['bytes_to_write'])}"
    seconds = summary["seconds_to_compute"]
    lines.append(f"Documents: {said}. New KV: {new}{f', in about {duration(seconds)}' if seconds else ''}.")
    if summary["tokens_left_to_demand"]:
        lines.append(f"{summary['tokens_left_to_demand']:,} more tokens get their KV when they are asked for.")
    if summary["dry_run"] and summary["bytes"] and (room := summary["room_bytes"]) is not None:
        whole, fitting = summary["characters"], summary["characters"] * room / summary["bytes"]
        lines.append(f"The corpus is {text_size(whole)}, and all of it will be searchable.")
        lines.append(f"The store has {decimal(room)} of room, for the KV of {text_size(fitting)} (--max-store-size).")
    return "\n".join(lines)
