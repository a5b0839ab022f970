"""Brings a request's stored KV to the device, a layer at a time, with the segments' tokens side by side."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, chain

import numpy as np
import torch
from torch import Tensor

from blender.prompt import Lookup
from storage.kv.loading import Loading
from storage.kv.segment import SegmentKV, SegmentShape, layer_parts

LAYERS_A_RUN = 4
"""So many layers are read, and copied to a GPU, at a time."""
_RUNS_AHEAD = 2


def runs_of(shape: SegmentShape) -> list[list[str]]:
    """The names of a segment file's parts, in the runs of layers that are read together."""
    parts = [layer_parts(layer, layer_shape.planes) for layer, layer_shape in enumerate(shape.layers)]
    return [list(chain(*parts[at : at + LAYERS_A_RUN])) for at in range(0, len(parts), LAYERS_A_RUN)]


class Staging:
    """For a device that computes where the segments are."""

    def __init__(self, hits: Sequence[Lookup], loading: Loading, device: torch.device) -> None:
        self._loading = loading
        self._device = device
        self._segments = [loading.segments[hit.key] for hit in hits]
        # From each segment's first matched token to its last. Any others are left out after the joining.
        self._matched = [slice(hit.span.indices[0], hit.span.indices[-1] + 1) for hit in hits]
        self._kept: Tensor | None = None
        lengths = [matched.stop - matched.start for matched in self._matched]
        if sum(lengths) > sum(len(hit.stored) for hit in hits):
            starts = accumulate(lengths, initial=0)
            kept = [np.add(hit.span.indices, at - hit.span.indices[0]) for hit, at in zip(hits, starts, strict=False)]
            self._kept = torch.from_numpy(np.concatenate(kept)).to(device)

    def kv(self, layer: int) -> Tensor:
        """[planes, kv_heads, stored tokens, width], as stored."""
        self._loading.wait(*layer_parts(layer, self._segments[0].shape.layers[layer].planes))
        joined = self._join(layer, self._matched)
        return joined if self._kept is None else joined.index_select(2, self._kept)

    @cached_property
    def _bytes(self) -> list[np.ndarray]:
        return [segment.kv.numpy() for segment in self._segments]

    def _join(self, layer: int, rows: Sequence[slice]) -> Tensor:
        # numpy slices and joins in less time than torch, and on one thread, which leaves a core to the loading.
        parts = []
        for segment, buffer, matched in zip(self._segments, self._bytes, rows, strict=True):
            start, end, size, dtype = segment.shape.kv[layer]
            parts.append(buffer[start:end].reshape(*size[:3], -1)[:, :, matched])
        return torch.from_numpy(np.concatenate(parts, axis=2)).view(dtype).to(self._device)

    def copies(self) -> dict[str, SegmentKV]:
        """The segments of which a whole copy is now on the device."""
        return {}


class CudaStaging(Staging):
    """Layers go from pinned memory to the GPU on a stream of their own, as soon as they have been read."""

    def __init__(
        self, hits: Sequence[Lookup], loading: Loading, device: torch.device, stream: torch.cuda.Stream
    ) -> None:
        super().__init__(hits, loading, device)
        self._stream = stream
        self._runs = runs_of(self._segments[0].shape)
        self._copies = {
            key: replace(segment, kv=torch.empty_like(segment.kv, device=device))
            for key, segment in loading.segments.items()
            if not segment.kv.is_cuda
        }
        for copy in self._copies.values():
            copy.kv.record_stream(stream)
        stream.wait_stream(torch.cuda.current_stream(device))  # that memory may still have been in use
        on_device = loading.segments | self._copies
        self._arriving = [on_device[hit.key] for hit in hits]
        self._arrivals: list[torch.cuda.Event] = []
        """For each run of layers whose copy has been started, the event of its end."""

    def _send(self, needed: int) -> None:
        """Starts the copies up to that of the `needed` run of layers, and a few more if they have been read."""
        for run in range(len(self._arrivals), min(len(self._runs), needed + 1 + _RUNS_AHEAD)):
            if run > needed and self._loading.pending(*self._runs[run]):
                return
            self._loading.wait(*self._runs[run])
            with torch.cuda.stream(self._stream):
                for key, copy in self._copies.items():
                    layers = copy.shape.kv[run * LAYERS_A_RUN : (run + 1) * LAYERS_A_RUN]
                    extent = slice(layers[0].start, layers[-1].end)
                    copy.kv[extent].copy_(self._loading.segments[key].kv[extent], non_blocking=True)
            self._arrivals.append(self._stream.record_event())

    def _join(self, layer: int, rows: Sequence[slice]) -> Tensor:
        run = layer // LAYERS_A_RUN
        self._send(run)
        torch.cuda.current_stream(self._device).wait_event(self._arrivals[run])
        parts = [
            segment.layer(layer)[:, :, matched].to(self._device)
            for segment, matched in zip(self._arriving, rows, strict=True)
        ]
        return torch.cat(parts, dim=2)

    def copies(self) -> dict[str, SegmentKV]:
        if len(self._arrivals) < len(self._runs):
            return {}
        torch.cuda.current_stream(self._device).wait_stream(self._stream)
        return {key: copy for key, copy in self._copies.items() if self._loading.is_whole(key)}
