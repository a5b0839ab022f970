"""In spare time, feeds answers that were served to exact prefill, and compares the two."""

import logging
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from blender.engine.runtime import Runtime
from blender.errors import PoolFullError
from blender.kvcache.block_table import BlockTable
from blender.method.divergence import Likeliest
from blender.method.verdict import Comparison, Verdict, Words
from blender.prompt import Prompt
from blender.runner import extend, extend_in_chunks
from blender.settings import BlendSettings
from blender.work import Work

AUDITED_TOKENS = 512
LIKELIEST = 128
_MOST_WAITING = 32
_OUTPUT_ROWS = 32

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Audit:
    prompt_tokens: int
    answer_tokens: int
    alike: bool
    served: Verdict | None
    """None if the answer was not blended."""
    milder: Verdict | None


@dataclass(frozen=True)
class AuditOrder:
    report: Callable[[Audit], None]
    """It is called on the engine's thread."""
    milder: BlendSettings | None = None
    """Settings that recompute less than the request's. They are tried too, so no user has to be their test."""


@dataclass(frozen=True, eq=False)
class Served:
    prompt: Prompt
    answer: list[int]
    likeliest: Likeliest | None
    """What the answer's tokens were taken from, if it was blended."""
    order: AuditOrder


class Auditor:
    """An audit pauses for requests, and keeps its blocks unless they need them."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._reclaim_cached = runtime, runtime.pool.reclaim
        self.waiting: list[Served] = []
        """The newest goes first."""
        self._begun: tuple[Served, Work[Audit]] | None = None
        self._is_stepping = False
        runtime.pool.reclaim = self._reclaim

    def add(self, served: Served) -> None:
        """When too many wait, the tenant with the most loses its oldest."""
        self.waiting.append(served)
        if len(self.waiting) > _MOST_WAITING:
            others = [one for one in self.waiting if not self._begun or one is not self._begun[0]]
            counts = Counter(one.prompt.scope.tenant for one in others)
            self.waiting.remove(max(others, key=lambda one: counts[one.prompt.scope.tenant]))

    def step(self) -> Future[Any] | None:
        """Advances by a layer, and returns what the next has to wait for. A failure only ends that audit."""
        served, work = self._begun = self._begun or (self.waiting[-1], self._audit(self.waiting[-1]))
        self._is_stepping = True
        try:
            return next(work)
        except StopIteration as end:
            served.order.report(end.value)
        except Exception as error:
            if not isinstance(error, PoolFullError):
                log.warning("An answer could not be audited", exc_info=error)
        finally:
            self._is_stepping = False
        self._begun = None
        self.waiting.remove(served)
        return None

    def forget(self, tenant: str) -> None:
        if self._begun and self._begun[0].prompt.scope.tenant == tenant:
            self._interrupt()
        self.waiting = [one for one in self.waiting if one.prompt.scope.tenant != tenant]

    def _interrupt(self) -> None:
        if self._begun:
            self._begun[1].close()
            self._begun = None

    def _reclaim(self, count: int) -> None:
        pool, wanted = self._runtime.pool, self._runtime.pool.free + count
        self._reclaim_cached(count)
        if pool.free < wanted and not self._is_stepping:
            self._interrupt()
            self._reclaim_cached(wanted - pool.free)

    def _audit(self, served: Served) -> Work[Audit]:
        prompt, answer, words = served.prompt, served.answer, Words(self._runtime.model.tokenizer, served.prompt)
        own = Comparison(served.likeliest, torch.tensor(answer)) if served.likeliest else None
        milder = (yield from self._try(served, served.order.milder)) if served.order.milder else None

        def compare(exact: Tensor) -> None:
            for comparison in filter(None, (own, milder)):
                comparison.add(exact)

        if own or milder:
            yield from self._feed_exactly(served, compare)
        return Audit(
            len(prompt.tokens),
            len(answer),
            prompt.needs.alike,
            own.verdict(words.unsupported(answer)) if own else None,
            milder.verdict(words.telling(answer)) if milder else None,
        )

    def _try(self, served: Served, settings: BlendSettings) -> Work[Comparison | None]:
        """What these settings would have chosen at each of the answer's tokens. None if they reuse nothing."""
        if not self._runtime.planner.plan(served.prompt, settings).reused:
            return None
        prefill = yield from self._runtime.prefiller.prefill(served.prompt, settings)
        parts = [Likeliest.of(prefill.logits, LIKELIEST)]
        with prefill.cache as cache:
            start = len(served.prompt.tokens)
            yield from _feed(cache, served.answer[:-1], start, lambda own: parts.append(Likeliest.of(own, LIKELIEST)))
        likeliest = Likeliest.joined(parts)
        return Comparison(likeliest, likeliest.tokens[:, 0])

    def _feed_exactly(self, served: Served, observe: Callable[[Tensor], object]) -> Work[None]:
        """It starts from what exact requests and the refiner have left in the prefix cache."""
        *tokens, last = served.prompt.tokens
        known = self._runtime.prefixes.match(served.prompt.scope, tuple(tokens), None)
        with self._runtime.prefixes.share(known) as cache:
            yield from extend_in_chunks(cache, tokens[known.tokens :], known.tokens)
            yield from _feed(cache, [last, *served.answer[:-1]], len(tokens), observe)


def _feed(cache: BlockTable, tokens: list[int], start: int, observe: Callable[[Tensor], object]) -> Work[None]:
    """`observe` gets the logits after the tokens, some rows at a time."""
    for first in range(0, len(tokens), _OUTPUT_ROWS):
        some = tokens[first : first + _OUTPUT_ROWS]
        observe((yield from extend(cache, some, start + first, outputs=len(some))))
