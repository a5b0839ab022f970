"""Continuous batching. Requests join and leave the decode batch at every step, and prefills run between the steps."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import Context, copy_context
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from blender.engine.decode import Input, step
from blender.engine.sampling import Sampler
from blender.errors import CancelledError, PoolFullError
from blender.kvcache.block_table import BlockTable
from blender.method.prefill import Blender, Prefill
from blender.method.report import Report
from blender.prompt import Prompt
from blender.runner import Pulse, extend
from blender.settings import BlendSettings, Sampling
from blender.specs import BLOCK_TOKENS

# A prefill runs this many steps' time between two steps. Slices any shorter would keep the batch from filling up.
_SLICE_IN_STEPS = 8


class Listener(Protocol):
    """Hears of a request's progress on the scheduler's thread. Nothing follows `fail`, or the last choice's end."""

    def cancelled(self) -> bool: ...

    def begin(self) -> None:
        """Its prefill starts."""

    def prefilled(self, report: Report) -> None: ...

    def token(self, choice: int, token: int, logits: Tensor) -> bool:
        """Whether the choice is to go on. logits: [vocabulary]."""

    def end(self, choice: int) -> None: ...

    def fail(self, error: Exception) -> None: ...


@dataclass(eq=False)
class Request:
    prompt: Prompt
    blend: BlendSettings
    sampling: Sampling
    choices: int
    listener: Listener
    owner: object = None
    """Requests with one owner count as one."""
    context: Context = field(default_factory=copy_context)
    """The caller's, so that a log line has its request's id."""
    first: Prefill | None = None
    keep: bool = True
    """Whether its KV may stay for a follow-up."""


@dataclass(eq=False)
class _Choice:
    request: Request
    number: int
    sampler: Sampler
    cache: BlockTable
    sparse: bool = False

    @property
    def position(self) -> int:
        """Of its last token, which has no KV yet."""
        return len(self.request.prompt.tokens) + len(self.sampler.tokens) - 1


class Scheduler:
    """Use it from one thread. When the pool runs short, the newest choice gives up its blocks, and later resumes."""

    def __init__(self, blender: Blender, max_running: int) -> None:
        self._blender, self._max_running = blender, max_running
        self._waiting: deque[list[_Choice]] = deque()
        self._running: list[_Choice] = []
        self._starting: list[_Choice] = []
        self._blocked = False
        self._step_seconds, self._stepped = blender.rates.pass_seconds, 0.0
        self.preemptions = 0

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._starting or self._running)

    @property
    def active(self) -> int:
        """How many requests are being worked on. Any thread may ask."""
        return len({choice.request.owner or choice.request for choice in (*self._running, *self._starting)})

    @property
    def has_room(self) -> bool:
        """Whether a new request would start without waiting for another."""
        return not (self._starting or self._blocked) and len(self._running) < self._max_running

    def submit(self, request: Request) -> None:
        def choice(number: int) -> _Choice:
            seed = None if request.sampling.seed is None else request.sampling.seed + number
            sampler = Sampler(replace(request.sampling, seed=seed), request.prompt.tokens)
            return _Choice(request, number, sampler, BlockTable(self._blender.pool))

        self._waiting.append([choice(number) for number in range(request.choices)])

    def forget(self, tenant: str) -> None:
        """Drops the tenant's earlier turns, and those under way will not be kept."""
        self._blender.prefixes.forget(tenant)
        for choices in (self._running, self._starting, *self._waiting):
            for choice in choices:
                choice.request.keep &= choice.request.prompt.scope.tenant != tenant

    def advance(self, pulse: Pulse) -> None:
        """Runs the next prefill if it can start, and else a step. `pulse` may submit more."""
        for request in {choices[0].request for choices in self._waiting if choices[0].request.listener.cancelled()}:
            self._drop(request)
        if self._waiting and (self.has_room or not self._running):
            self._starting = self._waiting.popleft()
            request = self._starting[0].request
            request.context.run(self._guard, request, lambda: self._start(request, pulse))
            self._starting = []
        elif self._running:
            self._step(pulse)
        if not self._waiting:
            self._blender.load_ahead(None)

    def _guard(self, request: Request, work: Callable[[], None]) -> None:
        try:
            work()
        except CancelledError:
            self._drop(request)
        except Exception as error:
            self._drop(request)
            request.listener.fail(error)

    def _drop(self, request: Request) -> None:
        self._waiting = deque(choices for choices in self._waiting if choices[0].request is not request)
        self._starting = [choice for choice in self._starting if choice.request is not request]
        for choice in [choice for choice in self._running if choice.request is request]:
            self._leave(choice)
        self._blocked = False

    def _leave(self, choice: _Choice) -> None:
        self._running.remove(choice)
        choice.cache.release()

    def _start(self, request: Request, outer: Pulse) -> None:
        choices, blender, prompt = self._starting, self._blender, request.prompt

        def pulse() -> None:
            outer()
            if self._waiting:
                blender.load_ahead((self._waiting[0][0].request.prompt, self._waiting[0][0].request.blend))
            if self._running and blender.pool.kv.is_cuda:  # or the whole prefill would be queued ahead of the next step
                torch.cuda.current_stream().synchronize()
            if self._running and time.perf_counter() - self._stepped > _SLICE_IN_STEPS * self._step_seconds:
                self._step(outer)
            if not self._starting or request.listener.cancelled():
                raise CancelledError

        earlier = choices[0].sampler.tokens[:-1]
        if request.first is None:
            request.listener.begin()
        # Each further choice will need its own copy of the last block, or be pre-empted at once.
        copies = min(len(choices), self._max_running) - 1 if self._running else 0
        with ExitStack() as stack:
            try:
                prefill = blender.prefill(
                    prompt, request.blend, pulse, again=request.first, room=len(earlier) + (1 + copies) * BLOCK_TOKENS
                )
                cache = stack.enter_context(prefill.cache)
                if earlier:
                    extend(blender.model, cache, earlier, len(prompt.tokens), pulse, outputs=0)
            except PoolFullError:
                if not self._running:
                    raise
                self._waiting.appendleft(choices)
                self._blocked = True
                return
            cache.trim(len(prompt.tokens) + len(earlier))
            for choice in choices:
                choice.cache = cache.fork(len(prompt.tokens) + len(earlier))
            self._running, self._starting = [*self._running, *choices], []
        if request.first is not None:
            request.keep = False  # its KV may no longer be what the first prefill says of it
        else:
            request.first = prefill
            request.listener.prefilled(prefill.report)
            for choice in choices:
                self._draw(choice, prefill.logits[-1])

    def _draw(self, choice: _Choice, logits: Tensor) -> None:
        request, token = choice.request, choice.sampler.draw(logits)
        wanted = request.listener.token(choice.number, token, logits)
        if (
            wanted
            and len(choice.sampler.tokens) < request.sampling.max_tokens
            and choice.position + 1 < self._blender.longest
        ):
            return
        if request.keep and request.first and choice.number == request.choices - 1:
            first, answer = request.first, choice.sampler.tokens[:-1]
            exact_until = (
                len(request.prompt.tokens) if first.exact_until is None and choice.sparse else first.exact_until
            )
            self._blender.prefixes.keep_turn(
                request.prompt, request.blend, answer, choice.cache, first.blended_by, exact_until
            )
        self._leave(choice)
        self._blocked = False
        request.listener.end(choice.number)

    def _step(self, pulse: Pulse) -> None:
        for request in {choice.request for choice in self._running if choice.request.listener.cancelled()}:
            self._drop(request)
        self._make_room()
        started, batch = time.perf_counter(), self._running[: self._max_running]
        if batch:
            self._run(batch, pulse)
        self._stepped = time.perf_counter()
        self._step_seconds = self._stepped - started

    def _make_room(self) -> None:
        for choice in self._running[: self._max_running]:
            while choice in self._running:
                try:
                    choice.cache.trim(choice.position + 1)
                    choice.cache.reserve(choice.position, choice.position + 1)
                    break
                except PoolFullError:
                    self._waiting.appendleft([self._running[-1]])
                    self._leave(self._running[-1])
                    self._blocked, self.preemptions = True, self.preemptions + 1

    def _run(self, batch: list[_Choice], pulse: Pulse) -> None:
        """If the step fails, each choice runs alone, so that only those at fault fail."""
        blender = self._blender
        for choice in batch:
            choice.sparse = blender.decodes_sparsely(choice.request.blend, choice.position + 1)
        inputs = [Input(one.cache, one.sampler.tokens[-1], one.position, one.sparse) for one in batch]
        try:
            logits = step(blender.model, inputs, blender.sparsity, pulse)
        except Exception as error:
            if len(batch) == 1:
                self._drop(batch[0].request)
                batch[0].request.listener.fail(error)
            for choice in batch:
                if choice in self._running:
                    self._run([choice], pulse)
            return
        for choice, own in zip(batch, logits, strict=True):
            if choice in self._running:
                self._guard(choice.request, partial(self._draw, choice, own))
