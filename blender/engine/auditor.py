"""Feeds answers that were served to exact prefill, and compares the two.

It never asks what the planner took the question to need, since that choice is what it checks.
"""

import logging
import time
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
from blender.method.records import find_records, passage_texts
from blender.method.verdict import Comparison, Verdict
from blender.prompt import Prompt
from blender.runner import extend, extend_in_chunks
from blender.settings import BlendSettings
from blender.work import Work

AUDITED_TOKENS = 512
LIKELIEST = 128
_MOST_WAITING = 32
_OUTPUT_ROWS = 32
_PATIENCE_SECONDS = 60

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Audit:
    prompt_tokens: int
    answer_tokens: int
    alike: bool
    """Whether most of its passages look alike."""
    served: Verdict | None
    """None if the answer was not blended."""
    milder: Verdict | None
    """On the order's `milder` settings, if they were tried."""


@dataclass(frozen=True)
class AuditOrder:
    """Asks for a request's answer to be audited."""

    report: Callable[[Audit], None]
    """It is called on the engine's thread."""
    milder: BlendSettings | None = None
    """Settings that recompute less than the request's. They are tried too, so no user has to be their test."""


@dataclass(frozen=True, eq=False)
class Served:
    """An answer that waits for its audit."""

    prompt: Prompt
    answer: list[int]
    likeliest: Likeliest | None
    """What the answer's tokens were taken from, if it was blended."""
    order: AuditOrder


@dataclass(frozen=True)
class _Begun:
    served: Served
    work: Work[Audit]


class Auditor:
    """An audit pauses for requests, and keeps its blocks unless they need them."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.waiting: list[Served] = []
        """The newest goes first."""
        self._begun: _Begun | None = None
        self._is_stepping = False
        self._waiting_since = 0.0
        runtime.pool.interruptions.append(self._give_way)

    @property
    def is_overdue(self) -> bool:
        """Whether answers have waited too long for spare time, with no audit ending meanwhile."""
        return bool(self.waiting) and time.monotonic() >= self._waiting_since + _PATIENCE_SECONDS

    def add(self, served: Served) -> None:
        """When too many wait, the tenant with the most loses its oldest."""
        if not self.waiting:
            self._waiting_since = time.monotonic()
        self.waiting.append(served)
        if len(self.waiting) > _MOST_WAITING:
            begun = self._begun.served if self._begun else None
            others = [other for other in self.waiting if other is not begun]
            counts = Counter(other.prompt.scope.tenant for other in others)
            self.waiting.remove(max(others, key=lambda other: counts[other.prompt.scope.tenant]))

    def step(self) -> Future[Any] | None:
        """Advances by a layer, and returns what the next has to wait for. A failure only ends that audit."""
        if self._begun is None:
            newest = self.waiting[-1]
            self._begun = _Begun(newest, self._audit(newest))
        served = self._begun.served
        self._is_stepping = True
        try:
            return next(self._begun.work)
        except StopIteration as end:
            served.order.report(end.value)
        except Exception as error:
            if not isinstance(error, PoolFullError):
                log.warning("An answer could not be audited", exc_info=error)
        finally:
            self._is_stepping = False
        self._begun = None
        self._waiting_since = time.monotonic()
        self.waiting.remove(served)
        return None

    def forget(self, tenant: str) -> None:
        if self._begun and self._begun.served.prompt.scope.tenant == tenant:
            self._interrupt()
        self.waiting = [served for served in self.waiting if served.prompt.scope.tenant != tenant]

    def _interrupt(self) -> None:
        if self._begun:
            self._begun.work.close()
            self._begun = None

    def _give_way(self) -> None:
        """For a pool that has run short, unless it is the audit itself that asks for blocks."""
        if not self._is_stepping:
            self._interrupt()

    def _audit(self, served: Served) -> Work[Audit]:
        prompt, answer = served.prompt, served.answer
        as_served = Comparison(served.likeliest, torch.tensor(answer)) if served.likeliest else None
        milder = None
        if served.order.milder:
            milder = yield from self._try(served, served.order.milder)
        comparisons = [comparison for comparison in (as_served, milder) if comparison]
        preferred: list[int] = []

        def compare(exact: Tensor) -> None:
            preferred.extend(exact.argmax(-1).tolist())
            for comparison in comparisons:
                comparison.add(exact)

        if comparisons:
            yield from self._feed_exactly(prompt, answer, compare)
        alike = self._looks_alike(prompt)
        counted = None
        if alike and len(prompt.spans) > 1 and any(comparison.verdict().disagrees for comparison in comparisons):
            counted = yield from self._holds_in_another_order(served, preferred)
        return Audit(
            prompt_tokens=len(prompt.tokens),
            answer_tokens=len(answer),
            alike=alike,
            served=as_served.verdict(counted) if as_served else None,
            milder=milder.verdict(counted) if milder else None,
        )

    def _looks_alike(self, prompt: Prompt) -> bool:
        passages = passage_texts(prompt, self._runtime.model.tokenizer.decode)
        in_records = sum(len(passage) for record in find_records(passages) for passage in record.passages)
        return 2 * in_records > sum(map(len, passages))

    def _holds_in_another_order(self, served: Served, preferred: list[int]) -> Work[list[bool]]:
        """For each token, whether exact prefill still prefers the same when the passages' halves change places.

        Among look-alikes it often quotes a wrong one itself, and which one then depends on their order.
        """
        reordered: list[int] = []
        swapped = _with_halves_swapped(served.prompt)
        yield from self._feed_exactly(swapped, served.answer, lambda exact: reordered.extend(exact.argmax(-1).tolist()))
        return [first == second for first, second in zip(preferred, reordered, strict=True)]

    def _try(self, served: Served, settings: BlendSettings) -> Work[Comparison | None]:
        """What these settings would have chosen at each of the answer's tokens. None if they reuse nothing."""
        if not self._runtime.planner.plan(served.prompt, settings).reused:
            return None
        prefill = yield from self._runtime.prefiller.prefill(served.prompt, settings)
        parts = [Likeliest.of(prefill.logits, LIKELIEST)]
        with prefill.cache as cache:
            start = len(served.prompt.tokens)
            yield from _feed(
                cache, served.answer[:-1], start, lambda logits: parts.append(Likeliest.of(logits, LIKELIEST))
            )
        likeliest = Likeliest.joined(parts)
        return Comparison(likeliest, likeliest.tokens[:, 0])

    def _feed_exactly(self, prompt: Prompt, answer: list[int], observe: Callable[[Tensor], object]) -> Work[None]:
        """It starts from what exact requests and the refiner have left in the prefix cache."""
        *tokens, last = prompt.tokens
        known = self._runtime.prefixes.match(prompt.scope, tuple(tokens), None)
        with self._runtime.prefixes.share(known) as cache:
            yield from extend_in_chunks(cache, tokens[known.tokens :], known.tokens)
            yield from _feed(cache, [last, *answer[:-1]], len(tokens), observe)


def _with_halves_swapped(prompt: Prompt) -> Prompt:
    tokens = prompt.tokens
    spans = [span.positions for span in prompt.spans]
    middle = len(spans) // 2
    first = tokens[spans[0].start : spans[middle - 1].stop]
    between = tokens[spans[middle - 1].stop : spans[middle].start]
    second = tokens[spans[middle].start : spans[-1].stop]
    return Prompt((*tokens[: spans[0].start], *second, *between, *first, *tokens[spans[-1].stop :]), scope=prompt.scope)


def _feed(cache: BlockTable, tokens: list[int], start: int, observe: Callable[[Tensor], object]) -> Work[None]:
    """`observe` gets the logits after the tokens, some rows at a time."""
    for first in range(0, len(tokens), _OUTPUT_ROWS):
        chunk = tokens[first : first + _OUTPUT_ROWS]
        logits = yield from extend(cache, chunk, start + first, outputs=len(chunk))
        observe(logits)
