"""Requests to the engine, each timed and compared with its reference."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from blender.engine.decode import Decoder, Input
from blender.engine.runtime import Runtime
from blender.engine.sparse import Sparsity
from blender.kvcache.block_table import BlockTable
from blender.prompt import Prompt
from blender.runner import extend
from blender.settings import BlendSettings
from blender.work import Work
from service.measure.settings import ANSWER_TOKENS
from service.measure.trials.driver import BATCH, Answer, Driver
from service.measure.trials.reference import Reference
from storage.keys import Scope

_FULL = BlendSettings("full", prefix_cache=False)


@dataclass(frozen=True)
class Case:
    prompt: Prompt
    first_turn: Prompt | None = None
    """If the prompt is a second turn, the first, which runs before it."""
    unstored: tuple[tuple[int, ...], ...] = ()
    """The segments that are to be misses."""


@dataclass(frozen=True)
class Trial:
    kl: float
    """Mean per token, from the reference's distribution to this one, along the reference's answer."""
    agreement: float
    """The share of those tokens that are this one's first choice too."""
    answer: list[int]
    seconds: float
    """To the first token."""
    ratio: float
    computed: float
    """The share of the context's tokens that went through the model, misses too."""
    exact: bool
    is_timed: bool = True
    """False if the reference stood in for an exact prefill. Then `seconds` comes from the engine's measured rates."""


@dataclass(frozen=True)
class ExactAnswer:
    answer: list[int]
    seconds: float
    """To the first token."""
    passages: int
    tokens: int
    """Of the prompt."""


def shares_prefixes(settings: BlendSettings) -> bool:
    """Whether each prompt starts from what those before it left in the prefix cache, as in a server."""
    return settings.mode == "auto" and settings.prefix_cache


def exact_seconds(runtime: Runtime, prefix: int, tokens: int) -> float:
    """What exact prefill of so many tokens takes by the engine's measured rates, if the first `prefix` are cached."""
    return runtime.planner.rates.compute_seconds(tokens - prefix, (tokens + prefix) / 2)


def run_trials(
    runtime: Runtime,
    cases: Iterable[tuple[Case, Reference]],
    settings: BlendSettings,
    record: Callable[[Case, Trial], Work[None]],
    *,
    with_answer: bool = True,
) -> Work[None]:
    """Records each as it ends. Answers that leave the reference's wait, to be decoded in a batch."""

    def record_with(case: Case, trial: Trial, tokens: list[int]) -> Work[None]:
        return record(case, replace(trial, answer=tokens if with_answer else []))

    if not shares_prefixes(settings):
        settings = replace(settings, prefix_cache=False)
    with Driver(runtime) as driver:
        batch = _Batch(runtime, driver)
        if settings.prefix_cache:
            driver.forget(Scope().tenant)
        for case, reference in cases:
            if _repeats_reference(runtime, case, settings, reference):
                prefix = case.prompt.prefix if case.prompt.spans else 0
                seconds = exact_seconds(runtime, prefix, len(case.prompt.tokens))
                trial = Trial(
                    kl=0.0,
                    agreement=1.0,
                    answer=[],
                    seconds=seconds,
                    ratio=1.0,
                    computed=1.0,
                    exact=True,
                    is_timed=False,
                )
                yield from record_with(case, trial, reference.answer)
                continue
            answer = yield from batch.start(case, settings, reference.limit if with_answer else 1)
            trial, agrees = yield from _compare(runtime, answer, reference, with_answer)
            if agrees or not with_answer:
                driver.cancel(answer)
                yield from record_with(case, trial, reference.answer)
            else:
                batch.add(answer, partial(record_with, case, trial))
        yield from batch.decode()


def run_exactly(
    runtime: Runtime, cases: Iterable[tuple[Case, Callable[[ExactAnswer], Work[None]]]], max_tokens: int
) -> Work[None]:
    """Answers each under exact prefill, and gives the result to the function beside it."""

    def record_with(record: Callable[[ExactAnswer], Work[None]], result: ExactAnswer, tokens: list[int]) -> Work[None]:
        return record(replace(result, answer=tokens))

    with Driver(runtime) as driver:
        batch = _Batch(runtime, driver)
        for case, record in cases:
            answer = yield from batch.start(case, _FULL, max_tokens)
            answer.cache.release()
            prompt = case.prompt
            result = ExactAnswer(
                answer=[], seconds=answer.seconds, passages=len(prompt.spans), tokens=len(prompt.tokens)
            )
            batch.add(answer, partial(record_with, record, result))
            if answer.has_ended and len(batch) == 1:
                yield from batch.decode()
        yield from batch.decode()


def follow(cache: BlockTable, start: int, tokens: Sequence[int], sparsity: Sparsity | None) -> Work[Tensor]:
    """The logits after each of the tokens, as decoding would give them."""
    if sparsity is None:
        return (yield from extend(cache, tokens, start, outputs=len(tokens)))
    decoder = Decoder(cache.pool, 1, sparsity)
    return torch.cat([decoder.step([Input(cache, token, at, True)]) for at, token in enumerate(tokens, start)]).cpu()


class _Batch:
    """Answers that have their first token and wait to be decoded. It never lets them outgrow the pool."""

    def __init__(self, runtime: Runtime, driver: Driver) -> None:
        self._runtime = runtime
        self._driver = driver
        self._waiting: dict[Answer, Callable[[list[int]], Work[None]]] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def start(self, case: Case, settings: BlendSettings, max_tokens: int) -> Work[Answer]:
        """A second turn starts from its first turn's KV, and from no other request's."""
        driver = self._driver
        requests = [answer.request for answer in self._waiting]
        held = sum(self._blocks(request.prompts[0], request.sampling.max_tokens) for request in requests)
        if len(self) == BATCH or held + 2 * self._blocks(case.prompt, max_tokens) > self._runtime.pool.blocks:
            yield from self.decode()
        if settings.prefix_cache:
            if case.first_turn:
                yield from driver.prefill(case.first_turn, settings)
            return (yield from driver.start(case.prompt, settings, max_tokens, keep=True))
        if case.first_turn:
            settings = replace(settings, prefix_cache=True)
            driver.forget(case.prompt.scope.tenant)
            yield from driver.prefill(case.first_turn, settings)
        else:
            yield from driver.cache_prefix(case.prompt)
        return (yield from driver.start(case.prompt, settings, max_tokens))

    def add(self, answer: Answer, record: Callable[[list[int]], Work[None]]) -> None:
        """`record` gets all of its tokens."""
        self._waiting[answer] = record

    def decode(self) -> Work[None]:
        yield from self._driver.resume(list(self._waiting))
        for answer, record in self._waiting.items():
            yield from record(answer.tokens)
        self._waiting.clear()

    def _blocks(self, prompt: Prompt, max_tokens: int) -> int:
        return self._runtime.pool.config.blocks_to_hold(len(prompt.tokens) + max_tokens)


def _repeats_reference(runtime: Runtime, case: Case, settings: BlendSettings, reference: Reference) -> bool:
    """Whether the request would compute just what the reference did, and no later one needs its KV."""
    if not reference.is_own or settings.prefix_cache or case.first_turn:
        return False
    if runtime.sparsity and runtime.sparsity.settings.unblended:
        return False
    return not runtime.planner.plan(case.prompt, settings).reused


def _compare(runtime: Runtime, answer: Answer, reference: Reference, with_answer: bool) -> Work[tuple[Trial, bool]]:
    """Forces the reference's answer in one pass, and says whether the greedy answer is known to be the same.

    A long answer nearly always leaves the reference's somewhere, so only its start is forced.
    """
    request, report = answer.request, answer.report
    start = len(request.prompts[0].tokens)
    compared = len(reference.log_probs)
    is_short = len(reference.answer) <= ANSWER_TOKENS
    expected = reference.answer if with_answer and is_short else reference.answer[:compared]
    logits = answer.logits
    with answer.cache as cache:
        if len(expected) > 1:
            is_sparse = runtime.decodes_sparsely(request.blend, request.provenances[0], start + 1)
            later = yield from follow(cache, start, expected[:-1], runtime.sparsity if is_sparse else None)
            logits = torch.cat([logits, later])
    agrees = (logits.argmax(-1) == torch.tensor(expected)).tolist()
    trial = Trial(
        kl=reference.kl(logits),
        agreement=sum(agrees[:compared]) / compared,
        answer=[],
        seconds=answer.seconds,
        ratio=report.ratio,
        computed=1 - report.reused_tokens / max(report.context_tokens, 1),
        exact=report.exact,
    )
    return trial, all(agrees) and expected == reference.answer
