"""Continuous batching: which sequences decode, which prompts are prefilled, and who gives up blocks."""

from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from blender.engine.auditor import Auditor
from blender.engine.fairness import FairQueue
from blender.engine.refiner import Prefix, Refiner
from blender.engine.request import Request, Sequence
from blender.engine.restoring import restore
from blender.engine.runtime import Runtime
from blender.errors import PoolFullError
from blender.kvcache.block_table import BlockTable
from blender.kvcache.prefix_cache import lineage_of
from blender.method.plan import Plan
from blender.method.prefill import Prefill
from blender.runner import extend
from blender.specs import BLOCK_TOKENS
from blender.work import Work

# A prefill overtakes others only if it is this much cheaper. Long prompts of like cost finish sooner one by one, and
# the later ones find what the first left in the prefix cache.
_OVERTAKING = 4


@dataclass(eq=False)
class Prefilling:
    """A prefill under way, for all of a new prompt's choices or for one that was pre-empted."""

    sequences: list[Sequence]
    work: Work[Prefill]
    awaited: Future[Any] | None = None
    steps: int = 0

    @property
    def request(self) -> Request:
        return self.sequences[0].request

    @property
    def ready(self) -> bool:
        return self.awaited is None or self.awaited.done()


class Scheduler:
    """The first `max_running` sequences in the fair order have places. One that loses its place keeps its blocks."""

    def __init__(self, runtime: Runtime, max_running: int) -> None:
        self._runtime, self._max_running = runtime, max_running
        self.queue = FairQueue()
        self.prefills: list[Prefilling] = []
        self.refiner, self.auditor = Refiner(runtime), Auditor(runtime)
        self._blocked = False
        self._paused: set[Request] = set()
        self.preemptions = 0
        self.running = 0
        """How many requests are being served or are paused. Any thread may read this and the next."""
        self.has_room = True
        """Whether a new request would start without waiting for another."""

    def add(self, request: Request) -> None:
        self.refiner.interrupt()
        self.queue.add(request)
        self._blocked = False

    def schedule(self) -> list[Sequence]:
        """Drops what was cancelled, starts the prefills that may start, and returns the sequences that can decode."""
        for request in self.queue.requests():
            if request.listener.cancelled:
                for sequence in self.queue.of(request):  # a conversation goes on from an answer that was cut short
                    self.keep(sequence)
                self.drop(request)
        paused = {request for request in self.queue.requests() if request.listener.paused}
        self._blocked &= paused == self._paused  # the blocks of one that has paused are there for the taking
        self._paused = paused
        placed = list(islice(self.queue.in_order(), self._max_running))
        begun = {sequence for prefill in self.prefills for sequence in prefill.sequences}
        waiting = [] if self._blocked else [one for one in placed if one.cache is None and one not in begun]
        for sequence in [] if self.prefills else waiting[:2]:  # the last prefill has changed the prefix cache
            sequence.request.forecasts.pop(sequence.prompt_index, None)
        for sequence in waiting:
            if sequence not in begun and self._may_start(sequence):
                begun.update(self._start(sequence).sequences)
        if following := next((one for one in waiting if one not in begun), None):
            with suppress(Exception):  # its own prefill will meet the same fault, and fail that request alone
                if plan := self._forecast(following):
                    self._runtime.prefiller.load_ahead(plan, (one.prompt for one in begun))
        elif not self.prefills:
            self._runtime.prefiller.drop_ahead()
        served = paused | {one.request for one in placed if one.cache} | {one.request for one in self.prefills}
        self.running = len(served)
        self.has_room = not (self.prefills or self._blocked) and len(placed) < self._max_running
        return [sequence for sequence in placed if sequence.cache]

    def _may_start(self, sequence: Sequence) -> bool:
        """Alone, or in one pass with those that have only just started, or ahead of much longer ones."""
        if not (others := [prefill.sequences[0] for prefill in self.prefills]):
            return True
        own, costs = self._cost(sequence), list(map(self._cost, others))
        if (
            not any(prefill.steps for prefill in self.prefills)
            and own + sum(costs) <= self._runtime.prefiller.runner.budget
        ):
            plan = self._forecast(sequence)
            opening = sequence.prompt.tokens[: BLOCK_TOKENS + (plan.known.tokens if plan else 0)]
            return all(other.prompt.tokens[: len(opening)] != opening for other in others)
        return _OVERTAKING * own <= min(costs)

    def _forecast(self, sequence: Sequence) -> Plan | None:
        request, index = sequence.request, sequence.prompt_index
        if index not in request.forecasts:
            request.forecasts[index] = None
            with suppress(Exception):  # as for loading ahead
                request.forecasts[index] = self._runtime.planner.plan(sequence.prompt, request.blend)
        return request.forecasts[index]

    def _cost(self, sequence: Sequence) -> int:
        plan = self._forecast(sequence)
        return (plan.rows if plan else len(sequence.prompt.tokens)) + len(sequence.answer)

    def _start(self, first: Sequence) -> Prefilling:
        request, sequences = first.request, [first]
        if not first.answer:
            sequences = [other for other in self.queue.of(request) if other.prompt_index == first.prompt_index]
            request.listener.begin()
        self.prefills.append(prefill := Prefilling(sequences, self._prefill(sequences)))
        return prefill

    def _prefill(self, sequences: list[Sequence]) -> Work[Prefill]:
        """Leaves each of the sequences with its cache."""
        runtime, first = self._runtime, sequences[0]
        request, prompt, earlier = first.request, first.prompt, first.answer[:-1]
        # Each further choice will need its own copy of the last block, or be pre-empted at once.
        copies = min(len(sequences), self._max_running) - 1 if self._holders() else 0
        room, again = len(earlier) + (1 + copies) * BLOCK_TOKENS, request.provenances.get(first.prompt_index)
        if first.prompt_index in request.saved and (again is None or again.is_exact):
            yield from restore(runtime, request, first.prompt_index)
        prefill = yield from runtime.prefiller.prefill(prompt, request.blend, again=again, room=room)
        with prefill.cache as cache:
            if earlier:
                yield from extend(cache, earlier, len(prompt.tokens), outputs=0)
            elif request.keep:  # others need not wait for its answer's end, and a sliding window has dropped nothing
                runtime.prefixes.keep(prompt.scope, prompt.tokens, cache, prefill.provenance, request.blend)
            cache.trim(length := len(prompt.tokens) + len(earlier))
            for sequence in sequences:
                sequence.cache, sequence.provenance = cache.fork(length), prefill.provenance
                sequence.blended_prefix = 0 if earlier else prefill.blended_prefix
        return prefill

    def end_prefill(self, prefill: Prefilling) -> None:
        prefill.work.close()
        self.prefills.remove(prefill)
        self._blocked = False

    def wait_for_room(self, prefill: Prefilling) -> bool:
        """For a prefill that the pool had no room for. False if there never will be any.

        It takes blocks from those behind it in the fair order, if that can be enough. If not, no prefill starts until
        blocks come back, or a stream of short prompts would keep a long one out for ever.
        """
        for one in [prefill, *(other for other in self.prefills if not other.steps)]:  # they stand behind it
            self.end_prefill(one)
        first, pool, order = prefill.sequences[0], self._runtime.pool, self._everyone()
        ahead, behind = (
            [one for one in part if one.cache] for part in (order[: order.index(first)], order[order.index(first) :])
        )
        kept = len({block for one in ahead if one.cache for block in one.cache.held.tolist()})
        if behind and not self.prefills and pool.blocks - kept >= pool.config.blocks_to_hold(first.position + 1):
            self._preempt(behind)
        else:
            self._blocked = bool(ahead or self.prefills)
            return self._blocked
        return True

    def make_room(self, batch: list[Sequence]) -> list[tuple[Sequence, BlockTable]]:
        """Reserves each one's next slot, and returns those that were not pre-empted for that."""
        for sequence in batch:
            while sequence.cache:
                try:
                    sequence.cache.trim(sequence.position + 1)
                    sequence.cache.reserve(sequence.position, sequence.position + 1)
                    sequence.cache.states.reserve(sequence.position, [sequence.position + 1])
                    break
                except PoolFullError:
                    order = self._holders()
                    self._preempt(order[order.index(sequence) + 1 :] or [sequence])
                    self._blocked = True
        return [(sequence, sequence.cache) for sequence in batch if sequence.cache]

    def _everyone(self) -> list[Sequence]:
        """In the fair order, and then those that are paused."""
        every = (one for request in self.queue.requests() for one in self.queue.of(request))
        return list(dict.fromkeys([*self.queue.in_order(), *every]))

    def _holders(self) -> list[Sequence]:
        return [sequence for sequence in self._everyone() if sequence.cache]

    def _preempt(self, candidates: list[Sequence]) -> None:
        """The last that has blocks of its own, or else the last. It resumes by computing its tokens again."""
        users = self._runtime.pool.in_sequences
        owners = (one for one in reversed(candidates) if one.cache and np.any(users[one.cache.held] == 1))
        victim = next(owners, candidates[-1])
        victim.release()
        self.preemptions += 1

    def keep(self, sequence: Sequence) -> None:
        """Leaves its turn in the prefix cache. Documents that have now opened two prompts are to be made exact."""
        prompt, settings, provenance = sequence.prompt, sequence.request.blend, sequence.provenance
        if not sequence.request.keep or sequence.cache is None:
            return
        if sequence.sparse:
            provenance = replace(provenance, exact_until=provenance.approximate_from(len(prompt.tokens)))
        written = sequence.answer[: sequence.request.listener.stops.get(sequence.choice)]
        answer, text = written[:-1], self._runtime.model.tokenizer.decode(written)
        self._runtime.conversations.keep_turn(prompt, settings, answer, sequence.cache, provenance, text)
        if (length := sequence.blended_prefix) and settings.mode == "auto" and not sequence.number:
            end = None if length >= len(prompt.context) else length - length % BLOCK_TOKENS
            lineage = lineage_of(settings, provenance.moved_from)
            self.refiner.waiting.append(Prefix(prompt.scope, (*prompt.tokens, *answer)[:end], lineage))

    def remove(self, sequence: Sequence) -> None:
        for prefill in [prefill for prefill in self.prefills if sequence in prefill.sequences]:
            self.end_prefill(prefill)
        sequence.release()
        self.queue.remove(sequence)
        self._blocked = False

    def drop(self, request: Request) -> None:
        for sequence in self.queue.of(request):
            self.remove(sequence)

    def forget(self, tenant: str) -> None:
        """Drops the tenant's earlier turns, and those under way will not be kept."""
        self.refiner.forget(tenant)
        self.auditor.forget(tenant)
        self._runtime.conversations.forget(tenant)
        for request in self.queue.requests():
            request.keep &= request.tenant != tenant
