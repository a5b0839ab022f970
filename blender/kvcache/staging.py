"""Brings a request's stored KV to the device, a layer at a time, with the segments' tokens side by side."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from blender.prompt import Lookup
from storage.kv.loading import Loading
from storage.kv.segment import SegmentKV, layer_parts

LAYERS_A_RUN = 4
"""So many layers are read, and copied to a GPU, at a time."""


class Staging:
    """For a device that computes where the segments are."""

    def __init__(self, hits: Sequence[Lookup], loading: Loading, device: torch.device) -> None:
        self._hits, self._loading, self._device = hits, loading, device
        self._matched = self._match({key: segment.kv for key, segment in loading.segments.items()})
        self._kept: Tensor | None = None
        lengths = [kv.shape[3] for kv in self._matched]
        if sum(lengths) > sum(len(hit.stored) for hit in hits):
            starts = accumulate(lengths, initial=0)
            kept = [np.add(hit.span.indices, at - hit.span.indices[0]) for hit, at in zip(hits, starts, strict=False)]
            self._kept = torch.from_numpy(np.concatenate(kept)).to(device)

    @cached_property
    def _bytes(self) -> list[np.ndarray]:
        return [kv.view(torch.uint8).numpy() for kv in self._matched]

    def _match(self, kv: dict[str, Tensor]) -> list[Tensor]:
        """Views from each segment's first matched token to its last. Any others are left out after the joining."""
        return [kv[hit.key][:, :, :, hit.span.indices[0] : hit.span.indices[-1] + 1] for hit in self._hits]

    def _keep(self, joined: Tensor) -> Tensor:
        return joined if self._kept is None else joined.index_select(2, self._kept)

    def kv(self, layer: int) -> Tensor:
        """[planes, kv_heads, stored tokens, width], as stored."""
        return self._keep(self._join(layer))

    def _join(self, layer: int) -> Tensor:
        self._loading.wait(*layer_parts(layer, self._matched[0].shape[1]))
        # numpy slices and joins in less time than torch, and on one thread, which leaves a core to the loading.
        joined = np.concatenate([kv[layer] for kv in self._bytes], axis=2)
        return torch.from_numpy(joined).view(self._matched[0].dtype).to(self._device)

    def keys(self, layer: int) -> Tensor:
        """Plane 0 of that, which is all that it waits for."""
        self._loading.wait(*layer_parts(layer, 1))
        return self._keep(torch.cat([kv[layer, :1].to(self._device) for kv in self._matched], dim=2))

    def copies(self) -> dict[str, SegmentKV]:
        """The segments of which a whole copy is now on the device."""
        return {}


class CudaStaging(Staging):
    """Layers go from pinned memory to the GPU on a stream of their own, as soon as they have been read."""

    def __init__(
        self, hits: Sequence[Lookup], loading: Loading, device: torch.device, stream: torch.cuda.Stream
    ) -> None:
        super().__init__(hits, loading, device)
        self._stream, self._layers = stream, len(self._matched[0])
        self._on_host = {key: segment.kv for key, segment in loading.segments.items() if not segment.kv.is_cuda}
        self._copies = {key: torch.empty_like(kv, device=device) for key, kv in self._on_host.items()}
        for copy in self._copies.values():
            copy.record_stream(stream)
        stream.wait_stream(torch.cuda.current_stream(device))  # that memory may still have been in use
        self._arriving = self._match({key: segment.kv for key, segment in loading.segments.items()} | self._copies)
        self._arrivals: list[torch.cuda.Event] = []
        self._joined: dict[int, tuple[Tensor, ...]] = {}

    def _parts(self, run: int) -> list[str]:
        layers = range(self._layers)[run * LAYERS_A_RUN : (run + 1) * LAYERS_A_RUN]
        return [part for layer in layers for part in layer_parts(layer, self._matched[0].shape[1])]

    def _send(self, needed: int) -> None:
        """Starts the copies up to that of the `needed` run of layers, and a few more if they have been read."""
        while (run := len(self._arrivals)) * LAYERS_A_RUN < self._layers and run <= needed + 2:
            if run > needed and self._loading.pending(*self._parts(run)):
                return
            self._loading.wait(*self._parts(run))
            layers = slice(run * LAYERS_A_RUN, (run + 1) * LAYERS_A_RUN)
            with torch.cuda.stream(self._stream):
                for key, kv in self._on_host.items():
                    self._copies[key][layers].copy_(kv[layers], non_blocking=True)
            self._arrivals.append(self._stream.record_event())

    def _join(self, layer: int) -> Tensor:
        run, index = divmod(layer, LAYERS_A_RUN)
        self._send(run)
        if run not in self._joined:
            torch.cuda.current_stream(self._device).wait_event(self._arrivals[run])
            parts = [kv[layer - index : layer - index + LAYERS_A_RUN] for kv in self._arriving]
            # In three dimensions and as words, the parts are joined by one quick kernel.
            words = torch.cat([part.flatten(0, 2).view(torch.int32) for part in parts], dim=1)
            self._joined = {run: words.view(parts[0].dtype).unflatten(0, parts[0].shape[:3]).unbind()}
        return self._joined[run][index]

    def copies(self) -> dict[str, SegmentKV]:
        if len(self._arrivals) * LAYERS_A_RUN < self._layers:
            return {}
        torch.cuda.current_stream(self._device).wait_stream(self._stream)
        whole = (key for key in self._copies if self._loading.is_whole(key))
        return {key: replace(self._loading.segments[key], kv=self._copies[key]) for key in whole}
