"""Starts the reading of a request's segments, which for the next request may be while the current one computes."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress

import torch

from blender.kvcache.segment_keys import SegmentKeys
from blender.kvcache.staging import CudaStaging, Staging, runs_of
from blender.models.model import Model
from blender.prompt import Lookup, Prompt
from storage.kv.loading import Loading
from storage.kv.segment import DIGEST_PART, SegmentShape
from storage.kv.segment_store import SegmentStore


class Loader:
    def __init__(self, store: SegmentStore, segment_keys: SegmentKeys, model: Model) -> None:
        self._store = store
        self._segment_keys = segment_keys
        self._device = model.kernels.device
        first, *later = runs_of(segment_keys.shape(1))
        self._runs = [[DIGEST_PART, *first], *later]
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        self._ahead_for: Prompt | None = None
        self._ahead: Loading | None = None
        self._reserving_for: Prompt | None = None
        self._reserving: Future[None] | None = None
        self._warming: Future[None] | None = None

    def reserve(self, lookups: Sequence[Lookup]) -> Future[None] | None:
        """Gets memory ready for the segments that are on the disk. After the future, `load` need not wait for that."""
        on_disk = self._shapes([lookup for lookup in lookups if lookup.stored and lookup.source == "disk"])
        if self._ahead and self._ahead.segments.keys() >= on_disk.keys():
            return None
        return self._store.reserve(list(on_disk.values()))

    def load(self, hits: Sequence[Lookup]) -> Loading:
        """Starts to read the segments, or hands over the reading that `load_ahead` has started."""
        if self._ahead and self._ahead.segments.keys() == {hit.key for hit in hits}:
            loading = self._ahead
            self._ahead = self._ahead_for = None
            return loading
        return Loading(self._store, self._shapes(hits), self._runs)

    def _shapes(self, hits: Sequence[Lookup]) -> dict[str, SegmentShape]:
        return {hit.key: self._segment_keys.shape(len(hit.span.segment)) for hit in hits}

    def warm_up(self, hits: Sequence[Lookup]) -> None:
        """Reads segments into the memory tier in the background, one request's at a time, if they fit there."""
        shapes = self._shapes(hits)
        idle = self._warming is None or self._warming.done()
        if idle and sum(shape.file_bytes for shape in shapes.values()) <= self._store.memory_bytes:
            self._warming = Loading(self._store, shapes, self._runs).finish()

    def stage(self, hits: Sequence[Lookup], loading: Loading) -> Staging:
        if self._stream and hits:
            return CudaStaging(hits, loading, self._device, self._stream)
        return Staging(hits, loading, self._device)

    def is_ahead_for(self, prompt: Prompt) -> bool:
        """Whether `load_ahead` has dealt with this prompt, even if there was nothing to read."""
        return prompt is self._ahead_for

    def holds_for(self, prompt: Prompt) -> bool:
        """Whether it has read ahead for this prompt, which has not taken its segments yet."""
        return self._ahead is not None and self.is_ahead_for(prompt)

    def load_ahead(self, prompt: Prompt, lookups: Sequence[Lookup]) -> None:
        """Starts to read a waiting prompt's segments. If their memory is not ready, a later call starts it."""
        if self._reserving_for is not prompt:
            self._reserving = self.reserve(lookups)
            self._reserving_for = prompt
        if self._reserving and not self._reserving.done():
            return
        if any(lookup.source == "disk" for lookup in lookups):
            with suppress(Exception):  # it will fail again in the request's own turn, and must not fail another
                self._ahead = self.load([lookup for lookup in lookups if lookup.stored])
        self._ahead_for = prompt
        self._reserving = self._reserving_for = None

    def drop_ahead(self) -> None:
        if self._ahead:
            self._ahead.close()
        self._ahead = self._ahead_for = None
