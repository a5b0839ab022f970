"""One request's stored KV on its way into the request's cache."""

from collections.abc import Sequence
from concurrent.futures import Future
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from blender.kernels.interface import Shift
from blender.kvcache.block_table import BlockTable
from blender.kvcache.staging import Staging
from blender.kvcache.stored_form import StoredForm
from blender.method.correction import interpolation, unpack
from blender.method.digests import digest_masks
from blender.profile import Profile
from blender.prompt import Lookup, Prompt
from blender.runner import PrefillRows, Runner, extend
from blender.work import Work
from storage.kv.loading import Loading
from storage.kv.segment import DIGEST_PART, layer_parts


class Context:
    """A `place` method would block until the parts that it needs have been read, so `pending` comes before it.

    stored, stale, fresh: [prompt tokens], true where a token has stored KV, where the cache already has KV for it that
    is open to recomputing, and where it has no KV at all.
    segment_numbers: [stored tokens], which of the hits each belongs to. `segments` counts the hits.
    stored_end: the position behind the last stored token.
    exact_layers: in how many of the first layers a selector has left fresh KV for every token.
    """

    def __init__(
        self,
        runner: Runner,
        prompt: Prompt,
        cache: BlockTable,
        hits: Sequence[Lookup],
        loading: Loading,
        staging: Staging,
        profile: Profile,
        form: StoredForm,
        stale: np.ndarray,
    ) -> None:
        self.runner = runner
        self.prompt = prompt
        self.cache = cache
        self.profile = profile
        self.form = form
        self.model = cache.pool.config.model
        self.tokens = torch.from_numpy(np.array(prompt.tokens))
        self.exact_layers = 0
        self._loading = loading
        self._staging = staging
        self._hits = [(hit.span, loading.segments[hit.key]) for hit in hits]
        self._placed_layers = set() if hits else set(range(self.model.geometry.layers))
        device = self.model.kernels.device

        hit_numbers = torch.full([len(prompt.tokens)], -1)
        for number, hit in enumerate(hits):
            np.put(hit_numbers.numpy(), hit.stored, number)
        self.stored = hit_numbers >= 0
        self.stored_end = max((hit.stored[-1] + 1 for hit in hits), default=0)
        self.segments = len(hits)
        self.segment_numbers = hit_numbers[self.stored].to(device)
        self._slot_mapping = cache.slot_mapping(self.stored.nonzero()[:, 0])
        self.stale = torch.zeros_like(self.stored).index_fill_(0, torch.from_numpy(stale), True)
        self.fresh = ~(self.stored | self.stale)
        self.fresh[: prompt.prefix] = False

        self._correction_tables: dict[int, Tensor] = {}
        if profile.correction and hits:
            self._correction_tables = unpack(profile.correction, self.model.geometry, device)
            indices, weights = interpolation(profile.correction.knots, [hit.span for hit in hits], len(prompt.tokens))
            self._correction_indices = indices[self.stored].to(device)
            self._correction_weights = weights[self.stored].to(device)

    def compute_prefix(self, known: int = 0) -> Work[None]:
        """Comes first. It computes what stands between the `known` tokens and the first segment, exactly."""
        tokens = self.prompt.tokens[known : self.prompt.prefix]
        if tokens:
            yield from extend(self.cache, tokens, known, outputs=0, runner=self.runner)

    def pending(self, layer: int) -> Future[None] | None:
        """A read that the layer still waits for. The digests come with the first layers."""
        owner = self.model.geometry.owner(layer)
        return self._loading.pending(*layer_parts(owner, self.model.geometry.specs[owner].planes))

    def stored_kv(self, layer: int) -> Tensor:
        """[planes, kv_heads, stored tokens, width], as `form` encodes it."""
        return self._staging.kv(layer)

    def correction(self, layer: int) -> Shift | None:
        """What the profile adds to the stored tokens. Layer 0's KV does not depend on the context."""
        if layer == 0 or layer not in self._correction_tables:
            return None
        return Shift(self._correction_tables[layer], self._correction_indices, self._correction_weights)

    def place(self, layer: int) -> None:
        """Puts the stored KV that a layer reads in the cache with its correction, unless it has been put there."""
        owner = self.model.geometry.owner(layer)
        if owner not in self._placed_layers:
            self.place_shifted(owner, self.stored_kv(owner), self.correction(owner))

    def place_shifted(self, layer: int, stored: Tensor, shift: Shift | None) -> None:
        """`stored` is the layer's `stored_kv`."""
        self.form.place(self.cache, layer, stored, self._slot_mapping, shift)
        self._placed_layers.add(layer)

    def in_digests(self, layer: int) -> Tensor:
        """[prompt tokens], true for the stored tokens that are in the layer's digests."""
        return self._digests[self.model.geometry.owner(layer)]

    @cached_property
    def _digests(self) -> Tensor:
        self._loading.wait(DIGEST_PART)
        return digest_masks(self._hits, self.model.geometry.cached_layers, len(self.tokens))


class ContextRows(PrefillRows):
    """Rows over a context's stored KV. The caller has made the blocks of any stale tokens of the prefix writable."""

    def __init__(self, context: Context, taken: Tensor, positions: Tensor | None = None, outputs: int = 0) -> None:
        """taken, positions: [rows]. Where each row's token is in the prompt, and where it is to stand if elsewhere."""
        self.context = context
        if positions is None:
            positions = taken
        part = range(context.prompt.prefix, len(context.tokens))
        tokens = context.tokens[taken]
        super().__init__(context.cache, tokens, positions, outputs, part=part, **context.profile.arithmetic)

    def pending(self) -> Future[None] | None:
        return self.context.pending(self.layer)
