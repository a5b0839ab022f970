"""Precomputes documents and enters them in the catalog, and takes them out again."""

import asyncio
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from blender.blender import Blender
from blender.model.runner import Pulse
from service.engine import Engine, Priority
from service.errors import RequestError
from service.prompts.builder import PromptBuilder
from service.prompts.cutting import Segment
from storage.catalog import Catalog, SegmentRow
from storage.document import Document
from storage.segment import Scope


@dataclass(frozen=True)
class CutDocument:
    document: Document
    segments: list[Segment]

    @property
    def tokens(self) -> int:
        return sum(len(segment.tokens) for segment in self.segments)


async def ingest(
    engine: Engine, catalog: Catalog, scope: Scope, collection: str, documents: Sequence[Document], max_tokens: int
) -> list[CutDocument]:
    """Returns an entry for each of `documents` once all are durable. Until then, queries see the catalog as it was."""
    ids, named = await asyncio.to_thread(distinct, documents)
    entries = await asyncio.to_thread(_cut_all, engine.loaded.prompts, named, max_tokens)
    await _precompute_all(engine, Priority.PRECOMPUTE, scope, entries)
    await engine.run(Priority.QUERY, partial(_commit, catalog, scope, collection, entries))
    by_id = {entry.document.id: entry for entry in entries}
    return [by_id[name] for name in ids]


async def complete(engine: Engine, catalog: Catalog, scope: Scope, collection: str, name: str) -> None:
    """Precomputes a document whose text is stored. If it changes meanwhile, that is left to whoever changed it."""

    def stored() -> Document | None:
        return catalog.get(scope.tenant, collection, [name]).get(name)

    def commit(blender: Blender, pulse: Pulse) -> None:
        if stored() == document:
            _commit(catalog, scope, collection, [entry], blender, pulse)
        else:
            blender.store.remove(catalog.unused({blender.key(scope, segment.tokens) for segment in entry.segments}))

    if (document := await asyncio.to_thread(stored)) is None:
        raise RequestError("The document was deleted before its turn came.")
    entry = CutDocument(document, await asyncio.to_thread(engine.loaded.prompts.cut, document.body))
    await _precompute_all(engine, Priority.JOB, scope, [entry])
    await engine.run(Priority.QUERY, commit)


def distinct(documents: Sequence[Document]) -> tuple[list[str], list[Document]]:
    """Each document's id, which defaults to a hash of its content; and the documents without repeats."""
    ids, named = [], dict[str, Document]()
    for index, document in enumerate(documents):
        content = [document.title, document.text, document.metadata]
        name = document.id or hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]
        if (first := named.setdefault(name, replace(document, id=name))) != replace(document, id=name):
            differing = "texts" if first.text != document.text else "titles or sets of metadata"
            message = f"The id {name!r} is given to two different {differing}."
            raise RequestError(message, param=f"documents[{index}].id")
        ids.append(name)
    return ids, list(named.values())


def _cut_all(prompts: PromptBuilder, documents: Sequence[Document], max_tokens: int) -> list[CutDocument]:
    entries, total = [], 0
    for document in documents:
        if prompts.far_over([document.body], max_tokens - total):
            raise _too_many_tokens(max_tokens)
        entries.append(CutDocument(document, prompts.cut(document.body)))
        total += entries[-1].tokens
        if total > max_tokens:
            raise _too_many_tokens(max_tokens)
    return entries


async def _precompute_all(engine: Engine, priority: Priority, scope: Scope, entries: Sequence[CutDocument]) -> None:
    for tokens in dict.fromkeys(segment.tokens for entry in entries for segment in entry.segments):
        await engine.run(priority, partial(_precompute, scope, tokens))


def _too_many_tokens(limit: int) -> RequestError:
    message = f'The documents are over the limit of {limit} tokens a call (--max-precompute-tokens). Use "wait": false.'
    return RequestError(message, param="documents", code="too_many_tokens")


def _precompute(scope: Scope, tokens: tuple[int, ...], blender: Blender, pulse: Pulse) -> None:
    blender.precompute(scope, tokens, pulse, verify=True)


def _commit(
    catalog: Catalog, scope: Scope, collection: str, entries: Sequence[CutDocument], blender: Blender, pulse: Pulse
) -> None:
    """At a query's priority, so that nothing can remove a shared segment between the last look and the commit."""

    def row(document: Document, segment: Segment) -> SegmentRow:
        key = blender.precompute(scope, segment.tokens, pulse)
        return SegmentRow(document.body[segment.start : segment.end], len(segment.tokens), key)

    rows = [(entry.document, [row(entry.document, segment) for segment in entry.segments]) for entry in entries]
    blender.store.remove(catalog.put(scope.tenant, collection, rows))


async def delete(engine: Engine, catalog: Catalog, tenant: str, collection: str, name: str) -> bool:
    """Whether there was such a document. The tenant's earlier turns go too, as they may hold its KV."""

    def work(blender: Blender, _: Pulse) -> bool:
        freed = catalog.delete(tenant, collection, name)
        if freed is not None:
            blender.store.remove(freed)
            blender.prefixes.forget(tenant)
        return freed is not None

    engine.check_loaded()
    return await engine.run(Priority.QUERY, work)
