"""A server's ways to precompute documents and enter them in the catalog."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from blender.method.prefill import Blender
from blender.runner import Pulse
from service.engine import Engine, Priority
from service.errors import RequestError
from service.ingestion.entries import CollectionWriter, CutDocument, Segments, distinct, segments_of
from storage.catalog.catalog import Catalog
from storage.document import Document
from storage.errors import NameTooLongError, StoreError, StoreFullError
from storage.keys import Scope


def writer_of(engine: Engine, catalog: Catalog, scope: Scope, collection: str) -> CollectionWriter:
    return CollectionWriter(catalog, engine.loaded.prompts, engine.loaded.blender.segment_keys, scope, collection)


async def ingest(
    engine: Engine, writer: CollectionWriter, documents: Sequence[Document], max_tokens: int
) -> list[CutDocument]:
    """Returns an entry for each of `documents` once all are durable. Until then, queries see the catalog as it was."""
    ids, named = await asyncio.to_thread(distinct, documents)
    entries = await asyncio.to_thread(_cut_all, writer, named, max_tokens)
    segments = segments_of(entries)
    try:
        with writer.catalog.disk.filling():
            await _precompute(engine, Priority.PRECOMPUTE, writer, segments)
            await asyncio.to_thread(writer.put, entries)
    except (StoreFullError, NameTooLongError):  # after any other failure the files stay, for the next try
        await asyncio.to_thread(writer.catalog.disk.abandon, segments)
        raise
    with suppress(StoreError):
        await _precompute(engine, Priority.PRECOMPUTE, writer, await asyncio.to_thread(writer.lost, entries))
    by_id = {entry.document.id: entry for entry in entries}
    return [by_id[name] for name in ids]


async def complete(engine: Engine, writer: CollectionWriter, name: str) -> None:
    """Precomputes a document whose text is stored."""
    catalog, place = writer.catalog, (writer.scope.tenant, writer.collection)
    if (document := (await asyncio.to_thread(catalog.get, *place, [name])).get(name)) is None:
        raise RequestError("The document was deleted before its turn came.")
    entry = await asyncio.to_thread(writer.cut, document)
    await asyncio.to_thread(catalog.claim, *place, document, entry.segments)
    await _precompute(engine, Priority.JOB, writer, entry.segments)
    await asyncio.to_thread(catalog.complete, *place, document, entry.rows)


def _cut_all(writer: CollectionWriter, documents: Sequence[Document], max_tokens: int) -> list[CutDocument]:
    entries, total = [], 0
    for document in documents:
        if writer.prompts.far_over([document.body], max_tokens - total):
            raise _too_many_tokens(max_tokens)
        entries.append(writer.cut(document))
        total += entries[-1].tokens
        if total > max_tokens:
            raise _too_many_tokens(max_tokens)
    return entries


def _too_many_tokens(limit: int) -> RequestError:
    message = f'The documents are over the limit of {limit} tokens a call (--max-precompute-tokens). Use "wait": false.'
    return RequestError(message, param="documents", code="too_many_tokens")


async def _precompute(engine: Engine, priority: Priority, writer: CollectionWriter, segments: Segments) -> None:
    def work(tokens: tuple[int, ...], blender: Blender, pulse: Pulse) -> None:
        blender.precompute(writer.scope, tokens, pulse, verify=True)

    for key, tokens in segments.items():
        if not await asyncio.to_thread(writer.catalog.disk.is_only_below, key):
            await engine.run(priority, partial(work, tokens))
            await asyncio.to_thread(writer.catalog.disk.publish, key)
