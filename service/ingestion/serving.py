"""A server's ways to precompute documents and enter them in the catalog."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from blender.method.prefill import Blender
from blender.runner import Pulse
from service.engine import Engine, Priority
from service.errors import RequestError
from service.ingestion.entries import CutDocument, Segments, Shelf, distinct, segments_of
from storage.catalog.catalog import Catalog
from storage.document import Document
from storage.errors import NameTooLongError, StoreError, StoreFullError
from storage.keys import Scope


def shelf_of(engine: Engine, catalog: Catalog, scope: Scope, collection: str) -> Shelf:
    return Shelf(catalog, engine.loaded.prompts, engine.loaded.blender.addresses, scope, collection)


async def ingest(engine: Engine, shelf: Shelf, documents: Sequence[Document], max_tokens: int) -> list[CutDocument]:
    """Returns an entry for each of `documents` once all are durable. Until then, queries see the catalog as it was."""
    ids, named = await asyncio.to_thread(distinct, documents)
    entries = await asyncio.to_thread(_cut_all, shelf, named, max_tokens)
    segments = segments_of(entries)
    try:
        with shelf.catalog.disk.filling():
            await _precompute(engine, Priority.PRECOMPUTE, shelf, segments)
            await asyncio.to_thread(shelf.put, entries)
    except (StoreFullError, NameTooLongError):  # after any other failure the files stay, for the next try
        await asyncio.to_thread(shelf.catalog.disk.abandon, segments)
        raise
    with suppress(StoreError):
        await _precompute(engine, Priority.PRECOMPUTE, shelf, await asyncio.to_thread(shelf.lost, entries))
    by_id = {entry.document.id: entry for entry in entries}
    return [by_id[name] for name in ids]


async def complete(engine: Engine, shelf: Shelf, name: str) -> None:
    """Precomputes a document whose text is stored."""
    catalog, place = shelf.catalog, (shelf.scope.tenant, shelf.collection)
    if (document := (await asyncio.to_thread(catalog.get, *place, [name])).get(name)) is None:
        raise RequestError("The document was deleted before its turn came.")
    entry = await asyncio.to_thread(shelf.cut, document)
    await asyncio.to_thread(catalog.claim, *place, document, entry.segments)
    await _precompute(engine, Priority.JOB, shelf, entry.segments)
    await asyncio.to_thread(catalog.complete, *place, document, entry.rows)


def _cut_all(shelf: Shelf, documents: Sequence[Document], max_tokens: int) -> list[CutDocument]:
    entries, total = [], 0
    for document in documents:
        if shelf.prompts.far_over([document.body], max_tokens - total):
            raise _too_many_tokens(max_tokens)
        entries.append(shelf.cut(document))
        total += entries[-1].tokens
        if total > max_tokens:
            raise _too_many_tokens(max_tokens)
    return entries


def _too_many_tokens(limit: int) -> RequestError:
    message = f'The documents are over the limit of {limit} tokens a call (--max-precompute-tokens). Use "wait": false.'
    return RequestError(message, param="documents", code="too_many_tokens")


async def _precompute(engine: Engine, priority: Priority, shelf: Shelf, segments: Segments) -> None:
    def work(tokens: tuple[int, ...], blender: Blender, pulse: Pulse) -> None:
        blender.precompute(shelf.scope, tokens, pulse, verify=True)

    for key, tokens in segments.items():
        if not await asyncio.to_thread(shelf.catalog.disk.is_only_below, key):
            await engine.run(priority, partial(work, tokens))
            await asyncio.to_thread(shelf.catalog.disk.publish, key)
