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
        self._runtime = runtime
        self._settings = settings
        self._wake = wake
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
        if work.urgent and not any(other.awaited for other in self.precomputes):
            self.precomputes.appendleft(work)
        else:
            self.precomputes.append(work)

    def step(self) -> bool:
        """False if nothing could be advanced."""
        return finish(self.stepping())

    def stepping(self) -> Work[bool]:
        """The same, with a pause before each layer of a decode step. That lets a loop run in another's spare time."""
        self._end_stopped_answers()
        batch = self.scheduler.schedule()
        lanes = self._lanes(can_decode=bool(batch))
        kinds = self._shares(has_requests=bool(lanes))
        if self.scheduler.auditor.is_overdue and self._is_spare_work_ready:
            kinds["audit"] = _AUDIT_SHARE
        if not kinds:
            return False
        kind = self._between_kinds.pick(kinds)
        started = time.perf_counter()
        lane = self._among_requests.pick(lanes) if kind == "requests" else None
        if kind == "audit":
            self._await_spare(self.scheduler.auditor.step())
        elif lane is None:
            self._advance_first(self.precomputes)
        elif lane == _DECODE:
            yield from self._decode(batch)
        else:
            prefill = self.scheduler.prefills[lane]
            prefill.request.context.run(self._advance_prefill, prefill)
        if self._runtime.pool.device.type == "cuda" and lane != _DECODE:
            self._keep_pace(alone=len(lanes) + len(kinds) <= 2)
        seconds = time.perf_counter() - started
        self._between_kinds.charge(kind, kinds[kind], seconds)
        if lane is not None:
            self._among_requests.charge(lane, lanes[lane], seconds)
        return True

    def _end_stopped_answers(self) -> None:
        """Ends those in whose text a listener has found a stop string since the last step."""
        for request in self.scheduler.queue.requests():
            if request.listener.stops:
                for sequence in self.scheduler.queue.of(request):
                    self._end_if_finished(sequence)

    def _lanes(self, *, can_decode: bool) -> dict[int, float]:
        """The weight of each piece of requests' work that can advance: the prefills, and the decode batch."""
        prefills = self.scheduler.prefills
        ready = [lane for lane, prefill in enumerate(prefills) if prefill.ready]
        not_begun = [lane for lane in ready if not prefills[lane].steps]
        if not_begun:  # they go first, so that they meet at the first layer
            ready = not_begun[:1]
        lanes = {lane: _PREFILL_WEIGHT / len(ready) for lane in ready}
        if can_decode:
            lanes[_DECODE] = 1
        return lanes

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
        previous = self._queued
        self._queued = torch.cuda.current_stream(self._runtime.pool.device).record_event()
        if alone and previous:
            previous.synchronize()
        else:
            self._queued.synchronize()

    def _shares(self, *, has_requests: bool) -> dict[_Kind, float]:
        """The share of the time for each kind of work that can advance. It also drops cancelled precomputes."""
        for cancelled in [work for work in self.precomputes if work.result.cancelled()]:
            cancelled.work.close()
            self.precomputes.remove(cancelled)
        if not self.precomputes:
            return {"requests": 1} if has_requests else {}
        if not has_requests:
            return {"precompute": 1}
        share = self._settings.background_share
        if any(work.awaited or (work.urgent and share > 0) for work in self.precomputes):
            share = max(share, _AWAITED_SHARE)
        return {"requests": 1 - share, "precompute": share} if share else {"requests": 1}

    @staticmethod
    def _advance_first(queue: deque[BackgroundWork]) -> Future[Any] | None:
        """Advances the queue's first work by a layer. Returns what its next step has to wait for."""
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
        except PoolFullError as error:
            if not self.scheduler.wait_for_room(prefill):
                self._fail(prefill.request, error)
        except Exception as error:
            self._fail(prefill.request, error)

    def _begin_answers(self, sequences: list[Sequence], prefill: Prefill) -> None:
        """Samples the first token of each of a prompt's choices."""
        request = sequences[0].request
        index = sequences[0].prompt_index
        request.provenances[index] = prefill.provenance
        try:
            request.listener.prefilled(index, prefill.report)
            logits = prefill.logits.to(self._runtime.model.kernels.device).expand(len(sequences), -1)
            self._append(sequences, logits, sample([sequence.sampler for sequence in sequences], logits))
        except Exception as error:
            self._fail(request, error)

    def _decode(self, batch: list[Sequence]) -> Work[None]:
        """One decode step. If it fails, each sequence runs alone, so that only those at fault fail."""
        batches = deque([batch])
        while batches:
            inputs, first_rows = self._inputs(batches.popleft())
            sequences = list(first_rows)
            if not sequences:
                continue
            drafted = len(inputs) - len(sequences)
            try:
                logits = yield from self.decoder.stepping(inputs)
                first_logits = logits[list(first_rows.values())] if drafted else logits
                sampled = sample([sequence.sampler for sequence in sequences], first_logits)
            except Exception as error:
                if len(sequences) == 1:
                    self._fail(sequences[0].request, error)
                else:
                    batches.extend([sequence] for sequence in sequences)
            else:
                self._append(sequences, first_logits, sampled)
                self.drafted += drafted
                self._accept_drafts(first_rows, inputs, logits)

    def _inputs(self, batch: list[Sequence]) -> tuple[list[Input], dict[Sequence, int]]:
        """A step's rows, and each sequence's first row: that of its last token, which its draft follows.

        Sequences that are pre-empted to make room have none.
        """
        with_room = self.scheduler.make_room(batch)
        inputs: list[Input] = []
        first_rows = {}
        for sequence, cache in with_room:
            sequence.sparse = self._is_sparse(sequence, sequence.position + 1)
            first_rows[sequence] = len(inputs)
            tokens = [sequence.answer[-1], *self._draft(sequence, cache, len(with_room))]
            for position, token in enumerate(tokens, sequence.position):
                inputs.append(Input(cache, token, position, sparse=sequence.sparse))
        return inputs, first_rows

    def _is_sparse(self, sequence: Sequence, tokens: int) -> bool:
        request = sequence.request
        return self._runtime.decodes_sparsely(request.blend, request.provenances[sequence.prompt_index], tokens)

    def _draft(self, sequence: Sequence, cache: BlockTable, batch: int) -> list[int]:
        """Guesses at the sequence's next tokens, with their slots reserved.

        It takes only blocks that are to be had without pre-empting. A sparse step has one row for each sequence.
        """
        at = sequence.position
        left = sequence.request.sampling.max_tokens - len(sequence.answer)
        most = min(self._settings.speculative_tokens, left - 1, self._runtime.longest - at - 3)
        if self._runtime.model.geometry.is_hybrid:
            most = min(most, MOST_STATES - 2)  # each row takes a state
        if most <= 0 or self._is_sparse(sequence, at + 1 + most):
            return []
        draft = sequence.lookup.draft(most, self._runtime.planner.rates.draft_cost(batch, at))
        try:
            cache.reserve(at, at + 1 + len(draft))
            cache.states.reserve(at, range(at + 1, at + 2 + len(draft)))
        except PoolFullError:
            return []
        return draft

    def _accept_drafts(self, rows: dict[Sequence, int], inputs: list[Input], logits: Tensor) -> None:
        """Samples from a sequence's drafted rows, for as long as the token that it has just got is the draft's.

        `rows` has the row that each sequence was last sampled from.
        """

        def was_drafted(sequence: Sequence, row: int) -> bool:
            if row >= len(inputs):
                return False
            return inputs[row].cache is sequence.cache and inputs[row].token == sequence.answer[-1]

        while rows:
            rows = {sequence: row + 1 for sequence, row in rows.items() if was_drafted(sequence, row + 1)}
            self.accepted += len(rows)
            for sequence, row in rows.items():
                if sequence.cache is None:  # another choice of its request has just failed
                    continue
                try:
                    row_logits = logits[row, None]
                    self._append([sequence], row_logits, sample([sequence.sampler], row_logits))
                except Exception as error:
                    self._fail(sequence.request, error)

    def _append(self, sequences: list[Sequence], logits: Tensor, tokens: list[int | None]) -> None:
        """Adds a token to each answer, and tells its listener. logits: [sequences, vocabulary]."""
        for sequence, row_logits, token in zip(sequences, logits, tokens, strict=True):
            if sequence.cache is None:  # another choice of its request has failed
                continue
            request = sequence.request
            try:
                if token is None:
                    raise FloatingPointError("the model's logits are not numbers")
                sequence.answer.append(token)
                request.listener.token(sequence.choice, token, row_logits)
                sequence.note_for_audit(row_logits)
                self._end_if_finished(sequence)
            except Exception as error:
                self._fail(request, error)

    def _end_if_finished(self, sequence: Sequence) -> None:
        if not sequence.answer:
            return
        reason = sequence.finish_reason(self._runtime.longest)
        if reason is None:
            return
        self.scheduler.keep(sequence)
        served = sequence.served()
        if served:
            self.scheduler.auditor.add(served)
        self.scheduler.remove(sequence)
        sequence.request.listener.end(sequence.choice, reason, sparse=sequence.sparse)

    def fail_all(self, error: Exception) -> None:
        for request in self.scheduler.queue.requests():
            self._fail(request, error)

    def _fail(self, request: Request, error: Exception) -> None:
        self.scheduler.drop(request)
        request.listener.fail(error)
