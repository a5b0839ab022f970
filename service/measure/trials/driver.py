"""Puts greedy requests through the engine's loop, as a server does."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Self

from torch import Tensor

from blender.engine.loop import EngineLoop
from blender.engine.request import FinishReason, Request
from blender.engine.runtime import Runtime
from blender.kvcache.block_table import BlockTable
from blender.method.report import Report
from blender.prompt import Prompt
from blender.settings import BlendSettings, Sampling, SchedulerSettings
from blender.work import Work

BATCH = 16


class Answer:
    """A request's listener. It pauses at the first token, until it is resumed or cancelled."""

    request: Request
    report: Report
    logits: Tensor
    """[1, vocabulary], from which the first token was taken."""
    seconds: float
    """To the first token."""
    cache: BlockTable
    """A fork of the prompt's KV, until `Driver.start`'s caller releases it or the driver ends."""

    def __init__(self, fork: Callable[[Request], BlockTable]) -> None:
        self._fork = fork
        self._started = time.perf_counter()
        self.tokens: list[int] = []
        self.stops: Mapping[int, int] = {}
        self.cancelled = self.paused = self.has_ended = False
        self.error: Exception | None = None

    def begin(self) -> None:
        pass

    def prefilled(self, prompt: int, report: Report) -> None:
        self.report = report
        self.cache = self._fork(self.request)

    def token(self, choice: int, token: int, logits: Tensor) -> None:
        if not self.tokens:
            self.seconds = time.perf_counter() - self._started
            self.logits = logits[None].cpu()
            self.paused = True
        self.tokens.append(token)

    def end(self, choice: int, reason: FinishReason, *, sparse: bool) -> None:
        self.has_ended = True

    def fail(self, error: Exception) -> None:
        self.error = error


class Driver:
    """Prompts are prefilled one at a time, so that each is timed alone. Their answers are decoded together.

    Its work pauses after each layer. `with` drops the requests and the forks of their KV that are left.
    """

    def __init__(self, runtime: Runtime, speculative_tokens: int = SchedulerSettings.speculative_tokens) -> None:
        self._runtime = runtime
        self._loop = EngineLoop(runtime, SchedulerSettings(max_running=BATCH, speculative_tokens=speculative_tokens))
        self._cached_prefixes: set[tuple[int, ...]] = set()
        self._forks = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for request in self._loop.scheduler.queue.requests():
            self._loop.scheduler.drop(request)
        self._forks.close()

    def start(self, prompt: Prompt, settings: BlendSettings, max_tokens: int, *, keep: bool = False) -> Work[Answer]:
        """Runs a request to its first token. With `keep`, its KV stays in the prefix cache."""
        answer = Answer(self._fork)
        sampling = Sampling(max_tokens, temperature=0)
        stop_tokens = self._runtime.model.stop_tokens
        answer.request = Request(
            [prompt], blend=settings, sampling=sampling, choices=1, listener=answer, stop_tokens=stop_tokens, keep=keep
        )
        self._loop.scheduler.add(answer.request)
        yield from self._run([answer], until=lambda: bool(answer.tokens))
        return answer

    def resume(self, answers: Sequence[Answer]) -> Work[None]:
        """Decodes them to their ends."""
        for answer in answers:
            answer.paused = False
        yield from self._run(answers, until=lambda: all(answer.has_ended for answer in answers))

    def cancel(self, answer: Answer) -> None:
        answer.cancelled = True
        self._loop.scheduler.schedule()

    def prefill(self, prompt: Prompt, settings: BlendSettings) -> Work[None]:
        """Leaves the prompt's KV in the prefix cache."""
        answer = yield from self.start(prompt, settings, 1, keep=True)
        answer.cache.release()

    def cache_prefix(self, prompt: Prompt) -> Work[None]:
        """What stands ahead of the first segment, such as the system prompt, which a server would have."""
        tokens = prompt.tokens[: prompt.prefix]
        if prompt.spans and tokens and tokens not in self._cached_prefixes:
            self._cached_prefixes.add(tokens)
            yield from self.prefill(Prompt(tokens, prefix=len(tokens) - 1, scope=prompt.scope), BlendSettings("full"))

    def forget(self, tenant: str) -> None:
        """Empties the tenant's prefix cache."""
        self._loop.scheduler.forget(tenant)
        self._cached_prefixes.clear()

    def _fork(self, request: Request) -> BlockTable:
        (sequence,) = self._loop.scheduler.queue.of(request)
        assert sequence.cache is not None
        return self._forks.enter_context(sequence.cache.fork(len(sequence.prompt.tokens)))

    def _run(self, answers: Sequence[Answer], until: Callable[[], bool]) -> Work[None]:
        while not until():
            yield from self._loop.stepping()
            for answer in answers:
                if answer.error:
                    raise answer.error
            waiting = [prefill.awaited for prefill in self._loop.scheduler.prefills if not prefill.ready]
            yield waiting[0] if waiting else None
