"""Precomputes straight into a store, which a server may be using too."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from blender.checkpoint.checkpoint import Checkpoint
from blender.kvcache.segment_keys import Recipe, SegmentKeys
from blender.method.prefill import Blender
from blender.profile import find_profile
from blender.settings import MemorySettings, ModelSettings
from blender.startup import build_model
from service.ingestion.batch.target import Advance, RejectedError
from service.ingestion.entries import CollectionWriter, CutDocument, segments_of
from service.ingestion.estimate import Estimate
from service.ingestion.stores import kv_dtype_for
from service.prompts.builder import PromptBuilder
from storage.catalog.catalog import Catalog
from storage.db.sqlite import SqliteDatabase
from storage.document import Document
from storage.errors import NameTooLongError, StoreFullError
from storage.keys import Scope
from storage.kv.ledger import bytes_used
from storage.kv.segment_store import SegmentStore


class LocalTarget:
    """The model is made ready to run only when there is something to compute."""

    def __init__(
        self, catalog: Catalog, settings: ModelSettings, scope: Scope, collection: str, cap: int | None = None
    ) -> None:
        self._cap = cap
        self._catalog, self._settings, self._checkpoint = catalog, settings, Checkpoint.load(settings.model)
        fingerprint, geometry = self._checkpoint.fingerprint, self._checkpoint.geometry
        recipe = Recipe(
            digest_share=find_profile(settings.model, fingerprint, geometry.layers, settings.profile).digest_share
        )
        segment_keys = SegmentKeys(fingerprint, geometry, recipe, kv_dtype_for(catalog, settings.kv_dtype))
        self.writer = CollectionWriter(
            catalog, PromptBuilder(self._checkpoint.tokenizer, geometry.max_model_len), segment_keys, scope, collection
        )

    @cached_property
    def _blender(self) -> Blender:
        model, profile = build_model(self._checkpoint, replace(self._settings, int8=False))
        del self._checkpoint
        return Blender(
            model,
            profile,
            SegmentStore(self._catalog.disk, 0),
            self.writer.segment_keys.kv_dtype,
            MemorySettings(pool_size=0),
        )

    def max_store_bytes(self) -> int | None:
        return self._catalog.settings().max_size if self._cap is None else self._cap

    def used_bytes(self) -> int | None:
        with self._catalog.database.transaction() as connection:
            return bytes_used(connection)

    def free_bytes(self) -> int | None:
        in_a_folder = isinstance(self._catalog.database, SqliteDatabase)
        return shutil.disk_usage(self._catalog.disk.root).free if in_a_folder else None

    def estimate(self, documents: Sequence[Document]) -> list[Estimate]:
        return [self.writer.estimate(document) for document in documents]

    def store(self, documents: Sequence[Document], advance: Advance) -> None:
        entries = [self.writer.cut(document) for document in documents]
        try:
            with self._catalog.disk.filling():
                self.compute(self.writer, entries, advance)
                self.writer.put(entries)
        except StoreFullError:
            self._catalog.disk.abandon(segments_of(entries))
            raise
        except NameTooLongError as error:
            raise RejectedError(str(error)) from error
        for key, tokens in self.writer.lost(entries).items():
            self._blender.precompute(self.writer.scope, tokens)
            self._catalog.disk.publish(key)

    def compute(self, writer: CollectionWriter, entries: Sequence[CutDocument], advance: Advance) -> None:
        """Computes the segments whose files are missing or damaged."""
        disk = self._catalog.disk
        for key, tokens in segments_of(entries).items():
            if disk.is_only_below(key):
                continue
            if disk.damage(key):
                self._blender.precompute(writer.scope, tokens, verify=True)
                advance(len(tokens))
            disk.note_use(key)
            disk.publish(key)

    def sources(self) -> Iterator[tuple[str, str | None]]:
        return (
            (entry.id, entry.source)
            for entry in self._catalog.listings(self.writer.scope.tenant, self.writer.collection)
        )

    def delete(self, name: str) -> None:
        self._catalog.delete(self.writer.scope.tenant, self.writer.collection, name)
