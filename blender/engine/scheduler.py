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
    """What its next layer has to wait for."""
    steps: int = 0
    """How often it has been advanced."""

    @property
    def request(self) -> Request:
        return self.sequences[0].request

    @property
    def ready(self) -> bool:
        return self.awaited is None or self.awaited.done()


class Scheduler:
    """The first `max_running` sequences in the fair order have places. One that loses its place keeps its blocks."""

    def __init__(self, runtime: Runtime, max_running: int) -> None:
        self._runtime = runtime
        self._max_running = max_running
        self.queue = FairQueue()
        self.prefills: list[Prefilling] = []
        self.refiner = Refiner(runtime)
        self.auditor = Auditor(runtime)
        self._blocked = False
        """Whether prefills have to wait for blocks to come back."""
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
        self._drop_cancelled()
        paused = {request for request in self.queue.requests() if request.listener.paused}
        if paused != self._paused:  # the blocks of one that has paused are there for the taking
            self._blocked = False
        self._paused = paused
        placed = list(islice(self.queue.in_order(), self._max_running))
        self._start_prefills(placed)
        batch = [sequence for sequence in placed if sequence.cache]
        decoding = {sequence.request for sequence in batch}
        prefilling = {prefill.request for prefill in self.prefills}
        self.running = len(paused | decoding | prefilling)
        self.has_room = not (self.prefills or self._blocked) and len(placed) < self._max_running
        return batch

    def _drop_cancelled(self) -> None:
        for request in self.queue.requests():
            if request.listener.cancelled:
                for sequence in self.queue.of(request):  # a conversation goes on from an answer that was cut short
                    self.keep(sequence)
                self.drop(request)

    def _start_prefills(self, placed: list[Sequence]) -> None:
        """Starts those that may start, and loads ahead for the first that has to wait."""
        begun = {sequence for prefill in self.prefills for sequence in prefill.sequences}
        waiting = []
        if not self._blocked:
            waiting = [sequence for sequence in placed if sequence.cache is None and sequence not in begun]
        if not self.prefills:  # the last prefill has changed the prefix cache
            for sequence in waiting[:2]:
                sequence.request.forecasts.pop(sequence.prompt_index, None)
        for sequence in waiting:
            if sequence not in begun and self._may_start(sequence):
                begun.update(self._start(sequence).sequences)
        following = next((sequence for sequence in waiting if sequence not in begun), None)
        if following:
            with suppress(Exception):  # its own prefill will meet the same fault, and fail that request alone
                plan = self._forecast(following)
                if plan:
                    self._runtime.prefiller.load_ahead(plan, (sequence.prompt for sequence in begun))
        elif not self.prefills:
            self._runtime.prefiller.drop_ahead()

    def _may_start(self, sequence: Sequence) -> bool:
        """A prefill starts alone, in one pass with those that have only just started, or ahead of far longer ones."""
        if not self.prefills:
            return True
        others = [prefill.sequences[0] for prefill in self.prefills]
        cost = self._cost(sequence)
        other_costs = [self._cost(other) for other in others]
        any_advanced = any(prefill.steps for prefill in self.prefills)
        if not any_advanced and cost + sum(other_costs) <= self._runtime.prefiller.runner.budget:
            # If another is about to compute its next block too, it waits, and then finds that in the prefix cache.
            plan = self._forecast(sequence)
            opening = sequence.prompt.tokens[: BLOCK_TOKENS + (plan.known.tokens if plan else 0)]
            return all(other.prompt.tokens[: len(opening)] != opening for other in others)
        return _OVERTAKING * cost <= min(other_costs)

    def _forecast(self, sequence: Sequence) -> Plan | None:
        """The plan that its prompt had when this was first asked. None if planning failed."""
        request, index = sequence.request, sequence.prompt_index
        if index not in request.forecasts:
            request.forecasts[index] = None
            with suppress(Exception):  # as for loading ahead
                request.forecasts[index] = self._runtime.planner.plan(sequence.prompt, request.blend)
        return request.forecasts[index]

    def _cost(self, sequence: Sequence) -> int:
        """How many rows its prefill is expected to compute."""
        plan = self._forecast(sequence)
        return (plan.rows if plan else len(sequence.prompt.tokens)) + len(sequence.answer)

    def _start(self, first: Sequence) -> Prefilling:
        request = first.request
        if first.answer:  # it was pre-empted, and resumes alone
            sequences = [first]
        else:
            sequences = [other for other in self.queue.of(request) if other.prompt_index == first.prompt_index]
            request.listener.begin()
        prefill = Prefilling(sequences, self._prefill(sequences))
        self.prefills.append(prefill)
        return prefill

    def _prefill(self, sequences: list[Sequence]) -> Work[Prefill]:
        """Leaves each of the sequences with its cache."""
        runtime, first = self._runtime, sequences[0]
        request, prompt = first.request, first.prompt
        earlier = first.answer[:-1]  # of one that was pre-empted
        # Each further choice will need its own copy of the last block, or be pre-empted at once.
        copies = min(len(sequences), self._max_running) - 1 if self._holders() else 0
        room = len(earlier) + (1 + copies) * BLOCK_TOKENS
        first_provenance = request.provenances.get(first.prompt_index)
        if first.prompt_index in request.saved and (first_provenance is None or first_provenance.is_exact):
            yield from restore(runtime, request, first.prompt_index)
        prefill = yield from runtime.prefiller.prefill(prompt, request.blend, replay=first_provenance, room=room)
        with prefill.cache as cache:
            if earlier:
                yield from extend(cache, earlier, len(prompt.tokens), outputs=0)
            elif request.keep:  # others need not wait for its answer's end, and a sliding window has dropped nothing
                runtime.prefixes.keep(prompt.scope, prompt.tokens, cache, prefill.provenance, request.blend)
            length = len(prompt.tokens) + len(earlier)
            cache.trim(length)
            for sequence in sequences:
                sequence.cache = cache.fork(length)
                sequence.provenance = prefill.provenance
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
        not_begun = [other for other in self.prefills if not other.steps]  # they stand behind it
        for ended in [prefill, *not_begun]:
            self.end_prefill(ended)
        pool = self._runtime.pool
        first = prefill.sequences[0]
        order = self._everyone()
        place = order.index(first)
        caches_ahead = [sequence.cache for sequence in order[:place] if sequence.cache]
        behind = [sequence for sequence in order[place:] if sequence.cache]
        held_ahead = {block for cache in caches_ahead for block in cache.held.tolist()}
        can_fit = pool.blocks - len(held_ahead) >= pool.config.blocks_to_hold(first.position + 1)
        if behind and can_fit and not self.prefills:
            self._preempt(behind)
            return True
        self._blocked = bool(caches_ahead or self.prefills)
        return self._blocked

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
        every = (sequence for request in self.queue.requests() for sequence in self.queue.of(request))
        return list(dict.fromkeys([*self.queue.in_order(), *every]))

    def _holders(self) -> list[Sequence]:
        return [sequence for sequence in self._everyone() if sequence.cache]

    def _preempt(self, candidates: list[Sequence]) -> None:
        """Takes the blocks of the last that has unshared ones, or else of the last. It resumes by a new prefill."""
        references = self._runtime.pool.in_sequences
        victim = candidates[-1]
        for sequence in reversed(candidates):
            if sequence.cache and np.any(references[sequence.cache.held] == 1):
                victim = sequence
                break
        victim.release()
        self.preemptions += 1

    def keep(self, sequence: Sequence) -> None:
        """Leaves its turn in the prefix cache. Documents that have now opened two prompts are to be made exact."""
        if not sequence.request.keep or sequence.cache is None:
            return
        prompt = sequence.prompt
        settings = sequence.request.blend
        provenance = sequence.provenance
        if sequence.sparse:
            provenance = replace(provenance, exact_until=provenance.approximate_from(len(prompt.tokens)))
        written = sequence.answer[: sequence.request.listener.stops.get(sequence.choice)]
        answer = written[:-1]  # the last token has no KV
        text = self._runtime.model.tokenizer.decode(written)
        self._runtime.conversations.keep_turn(prompt, settings, answer, sequence.cache, provenance, text)
        length = sequence.blended_prefix
        if length and settings.mode == "auto" and sequence.number == 0:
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
            if request.tenant == tenant:
                request.keep = False
