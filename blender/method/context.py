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
    segment_numbers: [stored tokens], which of the hits each belongs to.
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
        self.runner, self.prompt, self.cache, self.profile = runner, prompt, cache, profile
        self.form = form
        self.model = model = cache.pool.config.model
        self._loading, self._staging = loading, staging
        self.tokens = torch.from_numpy(np.array(prompt.tokens))
        self.exact_layers = 0
        self._placed = set() if hits else set(range(model.geometry.layers))
        self._hits = [(hit.span, loading.segments[hit.key]) for hit in hits]
        numbers = torch.full([len(prompt.tokens)], -1)
        for number, hit in enumerate(hits):
            np.put(numbers.numpy(), hit.stored, number)
        self.stored, self.segments = numbers >= 0, len(hits)
        self.stored_end = max((hit.stored[-1] + 1 for hit in hits), default=0)
        self.segment_numbers = numbers[self.stored].to(model.kernels.device)
        self._slot_mapping = cache.slot_mapping(self.stored.nonzero()[:, 0])
        self.stale = torch.zeros_like(self.stored).index_fill_(0, torch.from_numpy(stale), True)
        self.fresh = ~(self.stored | self.stale)
        self.fresh[: prompt.prefix] = False
        self._tables: dict[int, Tensor] = {}
        if profile.correction and hits:
            device, spans = model.kernels.device, [hit.span for hit in hits]
            self._tables = unpack(profile.correction, model.geometry, device)
            terms = interpolation(profile.correction.knots, spans, len(prompt.tokens))
            self._terms = [part[self.stored].to(device) for part in terms]

    def compute_prefix(self, known: int = 0) -> Work[None]:
        """Comes first. It computes what stands between the `known` tokens and the first segment, exactly."""
        if rest := self.prompt.tokens[known : self.prompt.prefix]:
            yield from extend(self.cache, rest, known, outputs=0, runner=self.runner)

    def pending(self, layer: int) -> Future[None] | None:
        """A read that the layer still waits for. The digests come with the first layers."""
        owner = self.model.geometry.owner(layer)
        return self._loading.pending(*layer_parts(owner, self.model.geometry.specs[owner].planes))

    def stored_kv(self, layer: int) -> Tensor:
        """[planes, kv_heads, stored tokens, width], as `form` encodes it."""
        return self._staging.kv(layer)

    def correction(self, layer: int) -> Shift | None:
        """What the profile adds to the stored tokens. Layer 0's KV does not depend on the context."""
        return Shift(self._tables[layer], *self._terms) if layer and layer in self._tables else None

    def place(self, layer: int) -> None:
        """Puts the stored KV that a layer reads in the cache with its correction, unless it has been put there."""
        if (layer := self.model.geometry.owner(layer)) not in self._placed:
            self.place_shifted(layer, self.stored_kv(layer), self.correction(layer))

    def place_shifted(self, layer: int, stored: Tensor, shift: Shift | None) -> None:
        """`stored` is the layer's `stored_kv`."""
        self.form.place(self.cache, layer, stored, self._slot_mapping, shift)
        self._placed.add(layer)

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
        self.context, options = context, context.profile.arithmetic
        at, part = taken if positions is None else positions, range(context.prompt.prefix, len(context.tokens))
        super().__init__(context.cache, context.tokens[taken], at, outputs, part=part, **options)

    def pending(self) -> Future[None] | None:
        return self.context.pending(self.layer)
