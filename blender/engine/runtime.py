"""The parts that run a model's requests, put together once, and the description of them that the service gets."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from blender.engine.restrictions import RulesCompiler
from blender.engine.sparse import Sparsity
from blender.errors import ModelError
from blender.kvcache.budget import make_pool
from blender.kvcache.conversations import Conversations
from blender.kvcache.loader import Loader
from blender.kvcache.pool import Codes, KVCacheConfig, Pool
from blender.kvcache.prefix_cache import PrefixCache, Provenance
from blender.kvcache.prefix_files import PrefixKeys
from blender.kvcache.segment_keys import Recipe, SegmentKeys
from blender.kvcache.stored_form import StoredForm
from blender.method.costs import Rates, measure_rates
from blender.method.facts import Caches
from blender.method.forms import stored_form
from blender.method.planner import Planner
from blender.method.precompute import Precomputer
from blender.method.prefill import Prefiller
from blender.method.warm_up import warm_up
from blender.models.model import Model
from blender.profile import Profile
from blender.settings import BlendSettings, KVDtype, MemorySettings, Sampling
from blender.tokenizer.tokenizer import Tokenizer
from storage.kv.disk import read_rate
from storage.kv.segment_store import SegmentStore


@dataclass(frozen=True)
class ModelInfo:
    """Any thread may use all of it."""

    tokenizer: Tokenizer
    segment_keys: SegmentKeys
    prefix_keys: PrefixKeys
    max_model_len: int
    longest: int
    """The most tokens that a prompt and its answer may have, which the pool may limit further."""
    vocabulary: int
    stop_tokens: frozenset[int]
    sampling: Sampling
    """The defaults of its generation config."""
    device: str
    dtype: str
    weights: str
    """Their form."""
    has_int8: bool
    """Whether it has weights for blending in int8."""
    rules_compiler: RulesCompiler


@dataclass(frozen=True)
class Runtime:
    """Use it from one thread."""

    model: Model
    store: SegmentStore
    segment_keys: SegmentKeys
    pool: Pool
    prefixes: PrefixCache
    conversations: Conversations
    precomputer: Precomputer
    planner: Planner
    prefiller: Prefiller
    sparsity: Sparsity | None
    max_model_len: int

    @classmethod
    def assemble(
        cls,
        model: Model,
        profile: Profile,
        store: SegmentStore,
        kv_dtype: KVDtype,
        memory: MemorySettings | None = None,
        recipe: Recipe | None = None,
    ) -> Self:
        memory = memory or MemorySettings()
        recipe = recipe or Recipe(digest_share=profile.digest_share)
        window = model.geometry.max_model_len
        max_model_len = memory.max_model_len or window
        if max_model_len > window:
            raise ModelError(f"--max-model-len is more than the model's window of {window:,} tokens.")
        keys = SegmentKeys(model.fingerprint, model.geometry, recipe, kv_dtype)
        sparsity = Sparsity(model, profile.sparse) if profile.sparse else None
        pool_dtype = torch.int8 if memory.int8_pool else None
        config = KVCacheConfig(model, pool_dtype, codes=sparsity.codes if sparsity else Codes())
        pool = make_pool(config, memory.pool_size, max_model_len, store.room_beside_pool)
        form = stored_form(model, kv_dtype)
        warm_up(pool, profile, form)
        rates = measure_rates(model, read_rate(store.disk.root))
        runtime = cls._around(PrefixCache(pool, memory.prefix_cache_size), profile, store, keys, rates, form)
        return replace(runtime, sparsity=sparsity, max_model_len=max_model_len)

    @classmethod
    def _around(
        cls,
        prefixes: PrefixCache,
        profile: Profile,
        store: SegmentStore,
        keys: SegmentKeys,
        rates: Rates,
        form: StoredForm,
    ) -> Self:
        """One with this prefix cache and its pool, the model's whole window, and no sparse decoding."""
        model = prefixes.pool.config.model
        conversations = Conversations(prefixes)
        planner = Planner(model.geometry, profile, Caches(prefixes, conversations, store, keys), rates)
        prefiller = Prefiller(planner, Loader(store, keys, model), store, prefixes, form)
        return cls(
            model=model,
            store=store,
            segment_keys=keys,
            pool=prefixes.pool,
            prefixes=prefixes,
            conversations=conversations,
            precomputer=Precomputer(form, keys, profile),
            planner=planner,
            prefiller=prefiller,
            sparsity=None,
            max_model_len=model.geometry.max_model_len,
        )

    def beside(self, store: SegmentStore, tokens: int) -> Self:
        """One that shares only the model, with a pool for so many tokens."""
        config = KVCacheConfig(self.model)
        prefixes = PrefixCache(Pool(config, config.blocks_to_hold(tokens)), size_bytes=None)
        rates = replace(self.planner.rates)  # a copy, so that its timings do not change ours
        return self._around(prefixes, self.planner.profile, store, self.segment_keys, rates, self.precomputer.form)

    def adopt(self, profile: Profile) -> None:
        self.planner.profile = self.precomputer.profile = profile

    @property
    def longest(self) -> int:
        return min(self.max_model_len, self.pool.longest)

    def describe(self) -> ModelInfo:
        model = self.model
        return ModelInfo(
            tokenizer=model.tokenizer,
            segment_keys=self.segment_keys,
            prefix_keys=PrefixKeys(self.pool.config),
            max_model_len=self.max_model_len,
            longest=self.longest,
            vocabulary=len(model.embedding),
            stop_tokens=model.stop_tokens,
            sampling=model.sampling,
            device=str(model.kernels.device),
            dtype=str(model.kernels.dtype).removeprefix("torch."),
            weights=model.weights,
            has_int8=model.int8,
            rules_compiler=RulesCompiler(model.tokenizer, len(model.embedding), model.stop_tokens),
        )

    def decodes_sparsely(self, settings: BlendSettings, provenance: Provenance, tokens: int) -> bool:
        """A request that asks for exact prefill gets exact decoding too."""
        if self.sparsity is None or settings.is_exact or tokens < self.sparsity.settings.min_tokens:
            return False
        return provenance.plan is not None or self.sparsity.settings.unblended
