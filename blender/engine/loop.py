"""The engine's loop. A step advances the decode batch by a token or more, or one prefill or precompute by a layer."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from blender.engine.decode import Decoder, Input
from blender.engine.fairness import TimeShare
from blender.engine.request import Request, Sequence
from blender.engine.runtime import Runtime
from blender.engine.sampling import sample
from blender.engine.scheduler import Prefilling, Scheduler
from blender.errors import PoolFullError
from blender.kvcache.block_table import BlockTable
from blender.method.prefill import Prefill
from blender.settings import SchedulerSettings
from blender.specs import MOST_STATES
from blender.work import Work, finish

_PREFILL_WEIGHT = 9  # to decoding's 1. Any less would keep the batch from filling up.
_AWAITED_SHARE = 0.2
_AUDIT_SHARE = 0.05  # of a busy engine's time, for an audit that is overdue
_DECODE = -1  # the prefills' lanes are their indices

_Kind = Literal["requests", "precompute", "audit"]


@dataclass(frozen=True)
class BackgroundWork:
    """Computing a segment's KV or passages' vectors, or tuning."""

    work: Work[Any]
    awaited: bool
    """Whether a client is waiting for it."""
    result: Future[Any] = field(default_factory=Future)
    """Cancelling it stops the work."""
    urgent: bool = False
    """It goes before other work that nobody awaits, even in the middle of that, so it must not use the runner."""


class EngineLoop:
    """Use it from one thread. It never blocks: `wake` is called, on any thread, when what it waits for has come."""

    def __init__(self, runtime: Runtime, settings: SchedulerSettings, wake: Callable[[], None] = lambda: None) -> None:
        self._runtime, self._settings, self._wake = runtime, settings, wake
        self.scheduler = Scheduler(runtime, settings.max_running)
        self.decoder = Decoder(runtime.pool, settings.max_running * (1 + settings.speculative_tokens), runtime.sparsity)
        self.precomputes: deque[BackgroundWork] = deque()
        self.chores: deque[BackgroundWork] = deque()
        """Work for spare time alone."""
        self._spare_awaited: Future[Any] | None = None
        self._between_kinds = TimeShare[_Kind]()
        self._among_requests = TimeShare[int]()
        self._queued: torch.Event | None = None
        self.drafted = self.accepted = 0

    def enqueue(self, work: BackgroundWork) -> None:
        """Urgent work never overtakes what a client waits for."""
        if work.urgent and not any(one.awaited for one in self.precomputes):
            self.precomputes.appendleft(work)
        else:
            self.precomputes.append(work)

    def step(self) -> bool:
        """False if nothing could be advanced."""
        return finish(self.stepping())

    def stepping(self) -> Work[bool]:
        """The same, with a pause before each layer of a decode step. That lets a loop run in another's spare time."""
        for request in self.scheduler.queue.requests():
            for sequence in self.scheduler.queue.of(request) if request.listener.stops else ():
                self._end_if_finished(sequence)
        batch, prefills = self.scheduler.schedule(), self.scheduler.prefills
        ready = [lane for lane, prefill in enumerate(prefills) if prefill.ready]
        # Those that have not begun go first, so that they meet at the first layer.
        ready = [lane for lane in ready if not prefills[lane].steps][:1] or ready
        lanes = {lane: _PREFILL_WEIGHT / len(ready) for lane in ready}
        lanes |= {_DECODE: 1} if batch else {}
        kinds = self._shares(has_requests=bool(lanes))
        if self.scheduler.auditor.is_overdue and self._is_spare_work_ready:
            kinds["audit"] = _AUDIT_SHARE
        if not kinds:
            return False
        kind, started = self._between_kinds.pick(kinds), time.perf_counter()
        lane = self._among_requests.pick(lanes) if kind == "requests" else None
        if kind == "audit":
            self._await_spare(self.scheduler.auditor.step())
        elif lane is None:
            self._advance_first(self.precomputes)
        elif lane == _DECODE:
            yield from self._decode(batch)
        else:
            prefills[lane].request.context.run(self._advance_prefill, prefills[lane])
        if self._runtime.pool.device.type == "cuda" and lane != _DECODE:
            self._keep_pace(alone=len(lanes) + len(kinds) <= 2)
        seconds = time.perf_counter() - started
        self._between_kinds.charge(kind, kinds[kind], seconds)
        if lane is not None:
            self._among_requests.charge(lane, lanes[lane], seconds)
        return True

    @property
    def has_spare_work(self) -> bool:
        """For when no request is there, not even one that waits."""
        scheduler = self.scheduler
        waiting = scheduler.refiner.waiting or scheduler.auditor.waiting or self.chores
        return bool(waiting) and self._is_spare_work_ready and not scheduler.queue.requests()

    @property
    def _is_spare_work_ready(self) -> bool:
        return self._spare_awaited is None or self._spare_awaited.done()

    def _await_spare(self, awaited: Future[Any] | None) -> None:
        self._spare_awaited = awaited
        if awaited:
            awaited.add_done_callback(lambda _: self._wake())

    def spare_step(self) -> None:
        """The refiner goes first, since audits start from what it has made exact."""
        if self.scheduler.refiner.waiting:
            self.scheduler.refiner.step()
        elif self.scheduler.auditor.waiting:
            self._await_spare(self.scheduler.auditor.step())
        else:
            self._await_spare(self._advance_first(self.chores))
        if self._runtime.pool.device.type == "cuda":
            self._keep_pace(alone=False)

    def _keep_pace(self, *, alone: bool) -> None:
        """Layers queued on a GPU cannot be overtaken or cancelled. Work that is alone stays one ahead, others none."""
        previous, self._queued = self._queued, torch.cuda.current_stream(self._runtime.pool.device).record_event()
        (previous if alone and previous else self._queued).synchronize()

    def _shares(self, *, has_requests: bool) -> dict[_Kind, float]:
        """Of the time, for the kinds of work that can advance. Precomputes run one by one."""
        for cancelled in [one for one in self.precomputes if one.result.cancelled()]:
            cancelled.work.close()
            self.precomputes.remove(cancelled)
        if not self.precomputes:
            return {"requests": 1} if has_requests else {}
        if not has_requests:
            return {"precompute": 1}
        share = self._settings.background_share
        if any(one.awaited or (one.urgent and share > 0) for one in self.precomputes):
            share = max(share, _AWAITED_SHARE)
        return {"requests": 1 - share, "precompute": share} if share else {"requests": 1}

    @staticmethod
    def _advance_first(queue: deque[BackgroundWork]) -> Future[Any] | None:
        """Returns what its next step has to wait for."""
        with suppress(InvalidStateError):  # it has just been cancelled
            try:
                if not queue[0].result.cancelled():
                    return next(queue[0].work)
                queue.popleft().work.close()
            except StopIteration as end:
                queue.popleft().result.set_result(end.value)
            except Exception as error:
                queue.popleft().result.set_exception(error)
        return None

    def _advance_prefill(self, prefill: Prefilling) -> None:
        try:
            prefill.steps += 1
            prefill.awaited = next(prefill.work)
            if prefill.awaited:
                prefill.awaited.add_done_callback(lambda _: self._wake())
        except StopIteration as end:
            self.scheduler.end_prefill(prefill)
            if not prefill.sequences[0].answer:
                self._begin_answers(prefill.sequences, end.value)
        except Exception as error:
            if not (isinstance(error, PoolFullError) and self.scheduler.wait_for_room(prefill)):
                self._fail(prefill.request, error)

    def _begin_answers(self, sequences: list[Sequence], prefill: Prefill) -> None:
        request, index = sequences[0].request, sequences[0].prompt_index
        request.provenances[index] = prefill.provenance
        try:
            request.listener.prefilled(index, prefill.report)
            logits = prefill.logits.to(self._runtime.model.kernels.device).expand(len(sequences), -1)
            self._append(sequences, logits, sample([sequence.sampler for sequence in sequences], logits))
        except Exception as error:
            self._fail(request, error)

    def _decode(self, batch: list[Sequence]) -> Work[None]:
        """If the step fails, each sequence runs alone, so that only those at fault fail."""
        batches = [batch]
        for some in batches:
            rows, inputs, starts = self.scheduler.make_room(some), list[Input](), {}
            for one, cache in rows:
                one.sparse, starts[one] = self._is_sparse(one, one.position + 1), len(inputs)
                tokens = [one.answer[-1], *self._draft(one, cache, len(rows))]
                inputs += [Input(cache, token, at, one.sparse) for at, token in enumerate(tokens, one.position)]
            if not (sequences := list(starts)):
                continue
            try:
                logits = yield from self.decoder.stepping(inputs)
                first = logits if len(inputs) == len(starts) else logits[list(starts.values())]
                sampled = sample([sequence.sampler for sequence in sequences], first)
            except Exception as error:
                if len(sequences) == 1:
                    self._fail(sequences[0].request, error)
                else:
                    batches += [[sequence] for sequence in sequences]
            else:
                self._append(sequences, first, sampled)
                self.drafted += len(inputs) - len(starts)
                self._accept(starts, inputs, logits)

    def _is_sparse(self, sequence: Sequence, tokens: int) -> bool:
        request = sequence.request
        return self._runtime.decodes_sparsely(request.blend, request.provenances[sequence.prompt_index], tokens)

    def _draft(self, sequence: Sequence, cache: BlockTable, batch: int) -> list[int]:
        """It takes only blocks that are to be had without pre-empting. A sparse step has one row for each sequence."""
        at, left = sequence.position, sequence.request.sampling.max_tokens - len(sequence.answer)
        most = min(self._settings.speculative_tokens, left - 1, self._runtime.longest - at - 3)
        most = min(most, MOST_STATES - 2) if self._runtime.model.geometry.is_hybrid else most  # each row takes a state
        if most <= 0 or self._is_sparse(sequence, at + 1 + most):
            return []
        draft = sequence.lookup.draft(most, self._runtime.planner.rates.draft_cost(batch, at))
        try:
            cache.reserve(at, at + 1 + len(draft))
            cache.states.reserve(at, range(at + 1, at + 2 + len(draft)))
        except PoolFullError:
            return []
        return draft

    def _accept(self, rows: dict[Sequence, int], inputs: list[Input], logits: Tensor) -> None:
        """A drafted row's logits count for as long as what has been sampled is the draft. `rows` are the last used."""

        def goes_on(one: Sequence, row: int) -> bool:
            return row < len(inputs) and inputs[row].cache is one.cache and inputs[row].token == one.answer[-1]

        while rows := {one: row + 1 for one, row in rows.items() if goes_on(one, row + 1)}:
            self.accepted += len(rows)
            for one, row in (pair for pair in rows.items() if pair[0].cache):
                try:
                    self._append([one], own := logits[row, None], sample([one.sampler], own))
                except Exception as error:
                    self._fail(one.request, error)

    def _append(self, sequences: list[Sequence], logits: Tensor, tokens: list[int | None]) -> None:
        """logits: [sequences, vocabulary]."""
        for sequence, own, token in zip(sequences, logits, tokens, strict=True):
            if sequence.cache is None:  # another choice of its request has failed
                continue
            request = sequence.request
            try:
                if token is None:
                    raise FloatingPointError("the model's logits are not numbers")
                sequence.answer.append(token)
                request.listener.token(sequence.choice, token, own)
                sequence.note(own)
                self._end_if_finished(sequence)
            except Exception as error:
                self._fail(request, error)

    def _end_if_finished(self, sequence: Sequence) -> None:
        if sequence.answer and (reason := sequence.finish_reason(self._runtime.longest)):
            self.scheduler.keep(sequence)
            if served := sequence.served():
                self.scheduler.auditor.add(served)
            self.scheduler.remove(sequence)
            sequence.request.listener.end(sequence.choice, reason, sparse=sequence.sparse)

    def fail_all(self, error: Exception) -> None:
        for request in self.scheduler.queue.requests():
            self._fail(request, error)

    def _fail(self, request: Request, error: Exception) -> None:
        self.scheduler.drop(request)
        request.listener.fail(error)
