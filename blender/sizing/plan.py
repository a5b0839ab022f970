"""Adds up a model's caches and weights for a workload."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

from blender.gguf.config import config_of
from blender.gguf.file import FLOAT_TYPES, GgufFile, open_gguf
from blender.sizing import families
from blender.sizing.caches import AttentionCache, Cache, DeltaNetState, RecurrentState
from blender.sizing.config import Config, read_config
from blender.sizing.images import image_tokens
from blender.sizing.layers import INDEXER, Rank
from blender.sizing.weights import weight_bytes
from blender.sizing.workload import RATIO, Workload
from blender.specs import BLOCK_TOKENS, ITEM_BYTES
from storage.errors import UserError

_SEGMENT_HEADER_BYTES = 400


@dataclass(frozen=True)
class Layers:
    kind: str
    count: int
    window: int | None
    page_bytes: int


@dataclass(frozen=True)
class Requests:
    tokens: int
    """With images and speculative tokens."""
    count: int
    count_per_device: int
    bytes_per_request: int


@dataclass(frozen=True)
class MemoryPlan:
    """docs/plan.md explains each field."""

    model_type: str
    kv_dtype: str
    layers: list[Layers]
    requests: list[Requests]
    tokens_per_image: int | None
    kv_bytes_per_token: int
    page_tokens: int
    page_bytes: int
    bytes_per_request: int
    devices: int
    kv_bytes_per_token_per_device: int
    kv_bytes: int
    pool_bytes: int
    peak_pool_bytes: int
    code_bytes: int
    segment_bytes: int
    disk_bytes: int | None
    disk_bytes_per_second: int | None
    weight_bytes: int | None
    notes: list[str]


def make_plan(model: str | Path, workload: Workload) -> MemoryPlan:
    """`model` is a config file, a folder, a GGUF file or a hub name."""
    file = open_gguf(model)
    whole = Config(config_of(file)) if file else read_config(model)
    config, family = families.decoder_of(whole)
    kinds = families.layer_kinds(config, family)
    running = kinds + families.mtp_kinds(config, kinds) if workload.mtp else kinds
    stored_dtype = workload.kv_dtype or workload.dtype
    kv_dtype = workload.dtype if stored_dtype == "int4" else stored_dtype  # only the disk has int4
    rank = Rank(
        config,
        dtype=workload.dtype,
        kv_dtype=kv_dtype,
        indexer_dtype=workload.indexer_dtype or kv_dtype,
        code_bits=workload.code_bits,
    )
    caches = rank.caches(running)
    on_device = replace(rank, tp=workload.tp).caches(running)
    on_disk = [
        replace(cache, dtype=stored_dtype) if isinstance(cache, AttentionCache) else cache
        for cache in rank.caches(kinds)
    ]
    _refuse_idle_options(workload, caches)

    per_image = image_tokens(whole, workload.image_size) if workload.images else None
    added = workload.speculative_tokens + workload.images * (per_image or 0)
    requests = [
        Requests(
            tokens=tokens + added,
            count=count,
            count_per_device=count_per_device,
            bytes_per_request=sum(cache.exact(tokens + added) for cache in caches),
        )
        for tokens, count, count_per_device in workload.requests()
    ]
    longest = requests[0].tokens
    held = [(cache, request.tokens, request.count_per_device) for request in requests for cache in on_device]
    pool_bytes = sum(count * cache.paged(tokens) for cache, tokens, count in held)
    weights, about_weights = _weights(config, kinds, file, workload)
    return MemoryPlan(
        model_type=config.values["model_type"],
        kv_dtype=stored_dtype,
        layers=[
            Layers(kind=cache.kind, count=count, window=_window(cache), page_bytes=cache.page_bytes)
            for cache, count in Counter(caches).items()
        ],
        requests=requests,
        tokens_per_image=per_image,
        kv_bytes_per_token=math.ceil(sum(cache.growth(longest) for cache in caches)),
        page_tokens=BLOCK_TOKENS,
        page_bytes=sum(cache.page_bytes for cache in caches),
        bytes_per_request=requests[0].bytes_per_request,
        devices=workload.tp * workload.dp,
        kv_bytes_per_token_per_device=math.ceil(sum(cache.growth(longest) for cache in on_device)),
        kv_bytes=sum(count * cache.exact(tokens) for cache, tokens, count in held),
        pool_bytes=pool_bytes,
        peak_pool_bytes=pool_bytes + sum(cache.peak(longest) - cache.paged(longest) for cache in on_device),
        code_bytes=sum(
            count * cache.spec.pages(tokens) * BLOCK_TOKENS * cache.code_bytes
            for cache, tokens, count in held
            if isinstance(cache, AttentionCache)
        ),
        segment_bytes=_segment_bytes(on_disk, workload.segment_tokens),
        disk_bytes=_disk_bytes(on_disk, workload),
        disk_bytes_per_second=_bandwidth(on_disk, workload),
        weight_bytes=weights,
        notes=[about_weights, *_notes(config, caches, longest)],
    )


def _weights(config: Config, kinds: list[str], file: GgufFile | None, workload: Workload) -> tuple[int | None, str]:
    """Their bytes, and a note."""
    counted = "Activations are not included."
    if file and file.types - {*FLOAT_TYPES}:
        if workload.quantization:
            raise UserError(f"--quantization was given, but the file's weights are {file.form} already.")
        return file.weight_bytes, counted
    reason = ""
    try:
        size = weight_bytes(config, kinds, ITEM_BYTES[workload.dtype], workload.quantization)
    except UserError as error:
        size = None
        reason = f" {error}"
    if size is None and workload.quantization:
        raise UserError(f"--quantization was given, but this model's weights cannot be counted.{reason}")
    note = counted if size else f"Weights and activations are not included.{reason}"
    return size, note


def _refuse_idle_options(workload: Workload, caches: list[Cache]) -> None:
    if workload.indexer_dtype and all(cache.kind != INDEXER for cache in caches):
        raise UserError("--indexer-dtype was given, but the model has no sparse indexer.")
    if workload.code_bits and not any(isinstance(cache, AttentionCache) for cache in caches):
        raise UserError("--code-bits was given, but the model has no layer that sparse decoding applies to.")


def _window(cache: Cache) -> int | None:
    if isinstance(cache, AttentionCache):
        return cache.spec.sliding_window
    if isinstance(cache, RecurrentState):
        return None
    return cache.window or None


def _segment_bytes(caches: list[Cache], tokens: int) -> int:
    if not tokens:
        return 0
    return _SEGMENT_HEADER_BYTES + sum(cache.stored(tokens) for cache in caches)


def _disk_bytes(caches: list[Cache], workload: Workload) -> int | None:
    if workload.corpus_tokens is None:
        return None
    segments, rest = divmod(workload.corpus_tokens, workload.segment_tokens)
    return segments * _segment_bytes(caches, workload.segment_tokens) + _segment_bytes(caches, rest)


def _bandwidth(caches: list[Cache], workload: Workload) -> int | None:
    """Loading hides when a segment is read in the time that its chosen tokens take to recompute."""
    if workload.prefill_rate is None:
        return None
    seconds = Fraction(workload.ratio or RATIO) * workload.segment_tokens / Fraction(workload.prefill_rate)
    return round(_segment_bytes(caches, workload.segment_tokens) / seconds)


def _notes(config: Config, caches: list[Cache], longest: int) -> list[str]:
    notes = []
    unserved = dict.fromkeys(cache.kind for cache in caches if not isinstance(cache, AttentionCache | DeltaNetState))
    if unserved:
        notes.append(
            f"kvblend cannot serve this model, because of its {', '.join(unserved)} layers. "
            "Pool and disk figures are what they would take."
        )
    limit = config.optional("max_position_embeddings")
    if limit and longest > limit:
        notes.append(f"{longest:,} tokens is more than the config's max_position_embeddings, {limit:,}.")
    if config.assumed:
        fields = ", ".join(f"{name} = {value}" for name, value in config.assumed.items())
        notes.append(f"The config omits fields, so transformers' defaults stand in: {fields}.")
    return notes
