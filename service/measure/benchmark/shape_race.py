"""Times a model's shape on random weights and random token ids, from the ids to the first token, in one process."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from torch.nn.attention import SDPBackend, sdpa_kernel

from blender.engine.runtime import Runtime
from blender.kvcache.pool import KVCacheConfig
from blender.loading.random_weights import random_checkpoint
from blender.method.precompute import SEGMENT_TOKENS
from blender.prompt import Prompt, Span
from blender.settings import BlendSettings, MemorySettings, ModelSettings
from blender.startup import build_model
from blender.work import finish
from service.measure.benchmark.stock import Stock
from service.measure.trials.driver import Driver
from service.measure.trials.stored import precompute
from storage.catalog.catalog import Catalog
from storage.errors import UserError
from storage.kv.disk import drop_page_cache
from storage.kv.segment_store import SegmentStore

_SYSTEM_TOKENS = 24
_QUESTION_TOKENS = 32
_NEW_TOKENS = 16
_ALL = 1 << 50

INT8_BASELINE_NAME = "all recomputed in int8"
INT8_BASELINE = BlendSettings("blend", ratio=0.99, selector="leading")
"""Shows how much of the gain is the arithmetic's. Ratio 1 would be exact prefill, and this selector runs no probe."""

Time = tuple[float, float | None, int | None, float | None]
"""Seconds to the first token, tokens a second after it, cached tokens and the ratio."""


class ShapeRace:
    def __init__(
        self, settings: ModelSettings, blend: BlendSettings, catalog: Catalog, longest: int, *, stock: bool
    ) -> None:
        checkpoint = random_checkpoint(settings.model, settings.device, quantization=settings.quantization)
        if longest + _NEW_TOKENS > checkpoint.geometry.max_model_len:
            raise UserError(
                f"{longest} tokens and an answer do not fit the model's window of {checkpoint.geometry.max_model_len}."
            )
        model, profile = build_model(checkpoint, settings)
        self.model = replace(model, stop_tokens=frozenset())
        self._catalog = catalog
        self._chance = random.Random(0)
        config = KVCacheConfig(model)
        on_gpu = model.kernels.device.type == "cuda"
        memory = MemorySettings(config.blocks_to_hold(longest + SEGMENT_TOKENS) * config.block_bytes)

        def runtime(host: int, gpu: int) -> Runtime:
            store = SegmentStore(catalog.disk, host, gpu if on_gpu else None)
            return Runtime.assemble(self.model, profile, store, settings.kv_dtype or profile.kv_dtype, memory)

        self._cold = runtime(host=0, gpu=0)
        from_memory = "blend from pinned memory" if on_gpu else "blend from memory"
        self.contenders: dict[str, Callable[[Prompt], Time]] = {
            "blend from disk": partial(self._time, self._cold, blend),
            from_memory: partial(self._time, runtime(host=_ALL, gpu=0), blend),
        }
        if on_gpu:
            self.contenders["blend from GPU memory"] = partial(self._time, runtime(host=0, gpu=_ALL), blend)
        self.contenders["full prefill"] = partial(self._time, self._cold, BlendSettings("full"))
        if profile.int8:
            self.contenders[INT8_BASELINE_NAME] = partial(self._time, self._cold, INT8_BASELINE)
        if stock:
            baseline = Stock(checkpoint.source)
            self.contenders["stock transformers, SDPA's own choice"] = partial(_time_stock, baseline)
            if on_gpu:
                self.contenders["stock transformers, flash attention"] = partial(_with_flash_attention, baseline)

    def prepare(self, tokens: int, rounds: int) -> tuple[list[Prompt], float]:
        """Prompts over one set of segments, each in a new order; and the rate at which those were precomputed."""
        context = self._ids(tokens - _SYSTEM_TOKENS - _QUESTION_TOKENS)
        segments = [context[at : at + SEGMENT_TOKENS] for at in range(0, len(context), SEGMENT_TOKENS)]
        prompts = [self._prompt(self._chance.sample(segments, len(segments))) for _ in range(rounds)]
        finish(precompute(self._cold, prompts[0].scope, [self._ids(SEGMENT_TOKENS)]))  # and with it the lead-in
        started = time.perf_counter()
        finish(precompute(self._cold, prompts[0].scope, segments))
        return prompts, len(context) / (time.perf_counter() - started)

    def _ids(self, count: int) -> tuple[int, ...]:
        return tuple(self._chance.choices(range(len(self.model.embedding)), k=count))

    def _prompt(self, segments: Sequence[tuple[int, ...]]) -> Prompt:
        tokens = tuple(range(_SYSTEM_TOKENS))
        spans = []
        for segment in segments:
            positions = range(len(tokens), len(tokens) + len(segment))
            spans.append(Span(segment, positions=positions, matched=positions, indices=range(len(segment))))
            tokens += segment
        return Prompt(tokens + self._ids(_QUESTION_TOKENS), tuple(spans), prefix=_SYSTEM_TOKENS)

    def _time(self, runtime: Runtime, settings: BlendSettings, prompt: Prompt) -> Time:
        with Driver(runtime, speculative_tokens=0) as driver:  # random weights repeat themselves, which flatters drafts
            finish(driver.cache_prefix(prompt))
            drop_page_cache(self._catalog.disk.root.glob("segments/*/*"))
            answer = finish(driver.start(prompt, replace(settings, prefix_cache=False), _NEW_TOKENS))
            answer.cache.release()
            started = time.perf_counter()
            finish(driver.resume([answer]))
        rate = (len(answer.tokens) - 1) / (time.perf_counter() - started)
        return answer.seconds, rate, answer.report.cached_tokens, answer.report.ratio


def _time_stock(stock: Stock, prompt: Prompt) -> Time:
    seconds, rate = stock.time(prompt.tokens, _NEW_TOKENS)
    return seconds, rate, None, None


def _with_flash_attention(stock: Stock, prompt: Prompt) -> Time:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return _time_stock(stock, prompt)
