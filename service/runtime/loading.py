"""Loads a server's model, and puts it together with the store."""

import logging
from contextlib import suppress

from blender.engine.runtime import Runtime
from blender.loading.checkpoint import Checkpoint
from blender.startup import build_model
from service.ingestion.stores import apply_settings, kv_dtype_for
from service.settings import ServerSettings
from storage.catalog.catalog import Catalog
from storage.errors import UnreachableError
from storage.headroom import DEFAULT_MAX_SIZE
from storage.kv.segment_store import SegmentStore

log = logging.getLogger(__name__)


def load_runtime(settings: ServerSettings, catalog: Catalog) -> Runtime:
    checkpoint = Checkpoint.load(settings.model.model, settings.model.quantization, settings.model.chat_template)
    if settings.max_model_len:
        checkpoint.shorten(settings.max_model_len)
    tuned = None
    with suppress(UnreachableError):  # tuning finds it once the object store is back
        tuned = catalog.profiles.get(checkpoint.origin)
    profile = checkpoint.profile(settings.model.profile, tuned=tuned)
    will_tune = settings.tune and profile.source == "none"
    model, profile = build_model(checkpoint, settings.model, profile, try_int8=will_tune)
    del checkpoint  # its weights must not count against the pool's budget
    kv_dtype = kv_dtype_for(catalog, settings.model.kv_dtype, profile)
    max_size = _max_store_size(settings, catalog)
    catalog.settings(max_tenant_size=settings.max_tenant_size)
    apply_settings(catalog, kv_dtype, max_size)
    on_gpu = settings.gpu_cache_size if model.kernels.device.type == "cuda" else None
    store = SegmentStore(catalog.disk, settings.memory_cache_size, on_gpu)
    runtime = Runtime.assemble(model, profile, store, kv_dtype, settings.memory)
    log.info(
        "The pool has %s blocks in %s bytes, for up to %s tokens a request.",
        runtime.pool.blocks,
        f"{runtime.pool.nbytes:,}",
        runtime.longest,
    )
    return runtime


def _max_store_size(settings: ServerSettings, catalog: Catalog) -> int | None:
    if settings.max_store_size is not None:
        return settings.max_store_size
    last = catalog.settings().max_size
    if last is None:
        return None
    return max(last, DEFAULT_MAX_SIZE)  # leaving the option out must not evict what a batch has computed
