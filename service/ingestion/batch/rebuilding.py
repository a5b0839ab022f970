"""Computes the KV that a store's documents lack, from their texts, as far as there is room."""

from collections.abc import Iterator
from dataclasses import replace

from service.ingestion.batch.local import LocalTarget
from service.ingestion.entries import CollectionWriter, CutDocument
from service.progress import progress_bar


def rebuild(target: LocalTarget, tenant: str | None, collection: str | None, *, alone: bool) -> dict[str, int]:
    """With `alone`, documents give up their KV for other models, dtypes and salts."""
    catalog = target.writer.catalog
    documents = 0
    computed = 0

    def entries() -> Iterator[tuple[CollectionWriter, CutDocument]]:
        owners = catalog.tenants() if tenant is None else [tenant]
        for owner in owners:
            names = catalog.collections(owner) if collection is None else [collection]
            for name in names:
                writer = replace(target.writer, scope=replace(target.writer.scope, tenant=owner), collection=name)
                for listing in catalog.listings(owner, name):
                    for document in catalog.get(owner, name, [listing.id]).values():
                        yield writer, writer.cut(document)

    def count(tokens: int) -> None:
        nonlocal computed
        computed += tokens
        advance(tokens)

    missing = sum(row.tokens for writer, entry in entries() for row in writer.lacking(entry.segments).values())
    with progress_bar("Rebuilding", missing, "tokens") as advance:
        for writer, entry in entries():
            if writer.complete(entry, alone=alone):
                target.compute(writer, entry.segments, count)
            documents += 1
    return {"documents": documents, "computed_tokens": computed}
