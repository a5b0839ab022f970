"""The engine as the event loop sees it."""

import asyncio
from collections.abc import Sequence
from concurrent import futures
from functools import cached_property
from typing import Protocol, TypeVar

from blender.engine.runtime import ModelInfo
from blender.engine.thread import Engine
from blender.work import Work
from service.errors import RequestError, engine_stopped
from service.prompts.builder import PromptBuilder
from storage.kv.segment import SegmentKV

T = TypeVar("T")


class Computer(Protocol):
    """`awaited` says that a client is waiting. If the caller is cancelled, the work stops at its next layer."""

    async def precompute(self, segments: Sequence[Sequence[int]], *, awaited: bool) -> list[SegmentKV]: ...

    async def run(self, work: Work[T], *, awaited: bool) -> T: ...


class EngineClient:
    """`info` and `prompts` refuse the request with 503 while there is no model."""

    def __init__(self, thread: Engine, stall_seconds: float) -> None:
        self.thread, self._stall_seconds = thread, stall_seconds

    @property
    def healthy(self) -> bool:
        stalled = self.thread.stalled_seconds
        return self.thread.alive and (stalled is None or stalled < self._stall_seconds)

    @property
    def loaded(self) -> bool:
        return self.thread.startup.done() and not self.thread.startup.exception()

    def check_loaded(self) -> None:
        if not self.thread.alive:
            raise engine_stopped()
        if not self.loaded:
            raise RequestError("The model is still loading.", status=503, code="model_loading")

    async def until_loaded(self) -> None:
        """For ever, if the model cannot be loaded."""
        while not self.loaded:
            await asyncio.sleep(0.05)

    @property
    def info(self) -> ModelInfo:
        self.check_loaded()
        return self.thread.startup.result()

    @cached_property
    def prompts(self) -> PromptBuilder:
        return PromptBuilder(self.info.tokenizer, self.info.max_model_len, self.info.longest)

    async def precompute(self, segments: Sequence[Sequence[int]], *, awaited: bool) -> list[SegmentKV]:
        return await asyncio.wrap_future(self.thread.precompute(segments, awaited=awaited))

    async def run(self, work: Work[T], *, awaited: bool) -> T:
        """For the embedding and rerank models, whose work is short beside a precompute."""
        return await asyncio.wrap_future(self.thread.enqueue(work, awaited=awaited, urgent=True))

    def run_now(self, work: Work[T]) -> T:
        """For a thread other than the event loop's."""
        done = self.thread.interject(work)
        while not futures.wait([done], timeout=1).done:
            self.check_loaded()
        return done.result()
