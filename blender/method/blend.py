"""DO_BLEND: sends the chosen tokens, those without KV and the question through the layers, over the stored KV."""

from concurrent.futures import Future

import torch
from torch import Tensor

from blender.kernels.interface import Shift
from blender.method.context import Context, ContextRows
from blender.method.correction import as_matrix
from blender.method.digests import seen_in_full
from blender.method.plan import Shortcuts
from blender.method.separators import SharedSeparators
from blender.work import Work

# A segment's mean error is drawn towards the whole context's, as if it had this many more tokens with that error.
# The context's is drawn towards zero in the same way.
_PRIOR_TOKENS = 8


def blend(
    context: Context, chosen: Tensor, samples: Tensor, shared: SharedSeparators, shortcuts: Shortcuts
) -> Work[Tensor]:
    """Returns logits: [1, vocabulary].

    chosen, samples: [prompt tokens], true for the tokens to recompute, and for the stored ones among them whose error
    the other stored tokens are shifted by.
    """
    rows = _BlendRows(context, chosen, samples, shared, shortcuts)
    yield from context.runner.run(rows)
    return rows.logits()


class _BlendRows(ContextRows):
    """In the profile's `full_layers`, all stored tokens are among the rows."""

    def __init__(
        self,
        context: Context,
        chosen: Tensor,
        samples: Tensor,
        shared: SharedSeparators,
        shortcuts: Shortcuts,
    ) -> None:
        self._wanted = chosen | context.fresh
        self._wanted[shared.targets] = False
        full = context.profile.full_layers
        self._full_layers = full and min(layer for layer in context.model.geometry.attending if layer >= full)
        taken = self._wanted | context.stored if self._full_layers else self._wanted
        super().__init__(context, taken.nonzero()[:, 0], outputs=1)
        self._shifter = _Shifter(context, samples, self._wanted) if samples.any() else None
        self._exact_layers = max(context.exact_layers, self._full_layers + 1 if self._full_layers else 0)
        self._sources = torch.tensor(shared.sources, dtype=torch.long)
        self._targets = context.cache.slot_mapping(torch.tensor(shared.targets, dtype=torch.long))
        self._shortcuts = shortcuts
        self._seen_in_full = seen_in_full(context.stored, self.positions)

    def pending(self) -> Future[None] | None:
        return super().pending() if self.layer >= self._exact_layers else None

    def attend(self, layer: int, queries: Tensor, kv: Tensor | None) -> Tensor:
        if kv is not None and layer >= self._exact_layers:
            if self._shifter and layer:  # layer 0's KV does not depend on the context
                self._shifter.place(layer, kv)
            else:
                self.context.place(layer)
        if layer and layer == self._full_layers:
            self.write(layer, kv)
            queries, kv = self.keep(self._wanted[self.positions], queries), None
        if layer == self._shortcuts.last_layer:
            self.write(layer, kv)
            queries, kv = self.keep(self.context.fresh[self.positions], queries), None
        among_passages = int(torch.searchsorted(self.positions, self.context.stored_end))
        if not among_passages or layer not in self._shortcuts.digest_layers:
            return super().attend(layer, queries, kv)
        # The question, which is all that follows the stored tokens, still sees every one.
        self.write(layer, kv)
        seen = self._seen_in_full | self.context.in_digests(layer)
        return self.attention_among(layer, self.rotated(layer, queries), seen, among_passages)

    def write(self, layer: int, kv: Tensor | None) -> None:
        super().write(layer, kv)
        if kv is not None and len(self._sources):
            rows = torch.searchsorted(self.positions, self._sources).to(kv.device)
            self.cache.store_kv(layer, kv.index_select(2, rows), self._targets)


class _Shifter:
    """Much of the error that the correction leaves is common to a segment.

    The recomputed tokens show it, and the others get it too.
    """

    def __init__(self, context: Context, samples: Tensor, wanted: Tensor) -> None:
        self._context, device = context, context.model.kernels.device
        self._among_stored = samples[context.stored].nonzero()[:, 0].to(device)
        self._among_rows = samples[wanted].nonzero()[:, 0].to(device)
        segments = context.segment_numbers[self._among_stored]
        members = (torch.arange(context.segments, device=device)[:, None] == segments).float()
        weights = members + _PRIOR_TOKENS / (len(segments) + _PRIOR_TOKENS)
        self._averaging = weights / (members.sum(1, keepdim=True) + _PRIOR_TOKENS)  # [segments, samples]
        self._indices = context.segment_numbers[:, None]
        self._weights = torch.ones(self._indices.shape, device=device)
        # Its terms are those of every layer.
        if correction := context.correction(context.model.geometry.cached_layers - 1):
            sampled = (correction.indices[self._among_stored], correction.weights[self._among_stored])
            self._mean_terms = self._averaging @ as_matrix(*sampled, correction.table.shape[2])
            self._indices = torch.cat([self._indices, correction.indices + context.segments], dim=1)
            self._weights = torch.cat([self._weights, correction.weights], dim=1)

    def place(self, layer: int, fresh: Tensor) -> None:
        """fresh: [planes, kv_heads, rows, width], free of position."""
        stored = self._context.stored_kv(layer)
        sampled = self._context.form.decode(layer, stored.index_select(2, self._among_stored))
        errors = fresh.index_select(2, self._among_rows).float() - sampled
        table = self._averaging @ errors
        if correction := self._context.correction(layer):
            table = torch.cat([table - self._mean_terms @ correction.table, correction.table], dim=2)
        self._context.place_shifted(layer, stored, Shift(table, self._indices, self._weights))
