"""Starts the reading of a request's segments, which for the next request may be while the current one computes."""

from collections.abc import Sequence
from contextlib import suppress

import torch

from blender.model.model import Model
from blender.precompute import Addresses
from blender.prompt import Lookup, Prompt
from blender.staging import CudaStaging, Staging
from storage.loading import Loading
from storage.segment import DIGEST_PARTS, layer_parts
from storage.segment_store import SegmentStore


class Loader:
    def __init__(self, store: SegmentStore, addresses: Addresses, model: Model) -> None:
        self._store, self._addresses, self._device = store, addresses, model.kernels.device
        specs = model.geometry.specs
        self._parts = [part for layer, spec in enumerate(specs) for part in layer_parts(layer, spec.planes)]
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        self._ahead_for: Prompt | None = None
        self._ahead: Loading | None = None

    def load(self, hits: Sequence[Lookup], first_parts: Sequence[str]) -> Loading:
        if self._ahead and self._ahead.segments.keys() == {hit.key for hit in hits}:
            loading, self._ahead, self._ahead_for = self._ahead, None, None
            loading.seconds_waited = 0
            return loading
        shapes = {hit.key: self._addresses.shape(len(hit.span.segment)) for hit in hits}
        return Loading(self._store, shapes, [*first_parts, *self._parts, *DIGEST_PARTS])

    def stage(self, hits: Sequence[Lookup], loading: Loading) -> Staging:
        if self._stream:
            return CudaStaging(hits, loading, self._device, self._stream)
        return Staging(hits, loading, self._device)

    def is_ahead_for(self, prompt: Prompt | None) -> bool:
        return prompt is self._ahead_for

    def load_ahead(self, prompt: Prompt, lookups: Sequence[Lookup], first_parts: Sequence[str]) -> None:
        if any(lookup.source == "disk" for lookup in lookups):
            with suppress(Exception):  # it will fail again in the request's own turn, and must not fail another
                self._ahead = self.load([lookup for lookup in lookups if lookup.stored], first_parts)
        self._ahead_for = prompt

    def drop_ahead(self) -> None:
        if self._ahead:
            self._ahead.close()
        self._ahead = self._ahead_for = None
