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
    """The chosen tokens and those without KV, less the separators that take another's KV."""

    def __init__(
        self,
        context: Context,
        chosen: Tensor,
        samples: Tensor,
        shared: SharedSeparators,
        shortcuts: Shortcuts,
    ) -> None:
        computed = chosen | context.fresh
        computed[shared.targets] = False
        super().__init__(context, computed.nonzero()[:, 0], outputs=1)
        self._shifter = _Shifter(context, samples, computed) if samples.any() else None
        self._separator_sources = torch.tensor(shared.sources, dtype=torch.long)
        self._separator_targets = context.cache.slot_mapping(torch.tensor(shared.targets, dtype=torch.long))
        self._shortcuts = shortcuts
        self._seen_in_full = seen_in_full(context.stored, self.positions) if shortcuts.digest_layers else None

    def pending(self) -> Future[None] | None:
        return super().pending() if self.layer >= self.context.exact_layers else None

    def attend(self, layer: int, queries: Tensor, kv: Tensor | None) -> Tensor:
        if kv is not None and layer >= self.context.exact_layers:
            if self._shifter and layer > 0:  # layer 0's KV does not depend on the context
                self._shifter.place(layer, kv)
            else:
                self.context.place(layer)
        if layer == self._shortcuts.last_layer:  # the chosen tokens leave their KV here, and go no further
            self.write(layer, kv)
            queries = self.keep(self.context.fresh[self.positions], queries)
            kv = None
        if self._seen_in_full is None or layer not in self._shortcuts.digest_layers:
            return super().attend(layer, queries, kv)
        rows_among_passages = int(torch.searchsorted(self.positions, self.context.stored_end))
        if rows_among_passages == 0:
            return super().attend(layer, queries, kv)
        # The question, which is all that follows the stored tokens, still sees every one.
        self.write(layer, kv)
        seen = self._seen_in_full | self.context.in_digests(layer)
        return self.attention_among(layer, self.rotated(layer, queries), seen, rows_among_passages)

    def write(self, layer: int, kv: Tensor | None) -> None:
        super().write(layer, kv)
        if kv is not None and len(self._separator_sources) > 0:
            rows = torch.searchsorted(self.positions, self._separator_sources).to(kv.device)
            self.cache.store_kv(layer, kv.index_select(2, rows), self._separator_targets)


class _Shifter:
    """Places stored KV, with each segment shifted by the mean error of its sampled tokens.

    Much of the error that the correction leaves is common to a segment, and the recomputed tokens show it. The kernel
    takes one `Shift`, so the table holds a vector for each segment, followed by the correction's vectors.
    """

    def __init__(self, context: Context, samples: Tensor, computed: Tensor) -> None:
        """samples, computed: [prompt tokens], true for those whose error is measured, and for the blend's rows."""
        self._context = context
        device = context.model.kernels.device
        # Where the samples are among the stored tokens, and among the blend's rows: [samples] each.
        self._among_stored = samples[context.stored].nonzero()[:, 0].to(device)
        self._among_rows = samples[computed].nonzero()[:, 0].to(device)
        segments = context.segment_numbers[self._among_stored]
        members = (torch.arange(context.segments, device=device)[:, None] == segments).float()
        weights = members + _PRIOR_TOKENS / (len(segments) + _PRIOR_TOKENS)
        self._averaging = weights / (members.sum(1, keepdim=True) + _PRIOR_TOKENS)  # [segments, samples]
        self._indices = context.segment_numbers[:, None]
        self._weights = torch.ones(self._indices.shape, device=device)
        # A correction's indices and weights are the same in every layer, so any layer's will do.
        correction = context.correction(context.model.geometry.cached_layers - 1)
        if correction:
            sample_terms = as_matrix(
                correction.indices[self._among_stored],
                correction.weights[self._among_stored],
                vectors=correction.table.shape[2],
            )
            self._mean_terms = self._averaging @ sample_terms  # [segments, the correction's vectors]
            self._indices = torch.cat([self._indices, correction.indices + context.segments], dim=1)
            self._weights = torch.cat([self._weights, correction.weights], dim=1)

    def place(self, layer: int, fresh: Tensor) -> None:
        """fresh: [planes, kv_heads, rows, width], free of position."""
        stored = self._context.stored_kv(layer)
        sampled = self._context.form.decode(layer, stored.index_select(2, self._among_stored))
        errors = fresh.index_select(2, self._among_rows).float() - sampled
        table = self._averaging @ errors
        correction = self._context.correction(layer)
        if correction:
            # The errors were measured without the correction, so its part of their mean is taken out.
            table = torch.cat([table - self._mean_terms @ correction.table, correction.table], dim=2)
        self._context.place_shifted(layer, stored, Shift(table, self._indices, self._weights))
