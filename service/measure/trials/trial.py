"""Prefills, each compared with its reference."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from blender.engine.decode import Decoder, Input
from blender.engine.runtime import Runtime
from blender.engine.sparse import Sparsity
from blender.kvcache.block_table import BlockTable
from blender.method.precompute import in_passes
from blender.method.prefill import Prefill
from blender.prompt import Prompt
from blender.runner import extend, extend_in_chunks
from blender.settings import BlendSettings
from blender.work import Work, aside
from service.measure.trials.greedy import Continuation, greedy_batch
from service.measure.trials.reference import Reference
from storage.keys import Scope
from storage.kv.segment_writer import SegmentWriter

_BATCH = 8


@dataclass(frozen=True)
class Case:
    prompt: Prompt
    first_turn: Prompt | None = None
    """If the prompt is a second turn, the first, which runs before it."""


@dataclass(frozen=True)
class Trial:
    kl: float
    """Mean per token, from the reference's distribution to this one, along the reference's answer."""
    agreement: float
    """The share of those tokens that are this one's first choice too."""
    answer: str
    seconds: float
    """To the first token's logits."""
    ratio: float


@dataclass(frozen=True)
class _Diverged:
    """A greedy answer is the reference's up to their first difference, so only the rest needs decoding."""

    case: Case
    trial: Trial
    shared: list[int]
    rest: Continuation


def precompute(runtime: Runtime, scope: Scope, segments: Iterable[Sequence[int]]) -> Work[None]:
    """Stores those whose files are not there."""
    stored, by_key = SegmentWriter(runtime.store.disk), {runtime.segment_keys.key(scope, one): one for one in segments}
    for keys in in_passes([key for key in by_key if not stored.holds(key)], lambda key: len(by_key[key])):
        computed = yield from runtime.precomputer.compute(*map(by_key.__getitem__, keys))
        for key, segment in zip(keys, computed, strict=True):
            yield from aside(partial(stored.write, key, segment))


def precompute_all(runtime: Runtime, prompt: Prompt) -> Work[None]:
    return precompute(runtime, prompt.scope, (span.segment for span in prompt.spans))


def keep_prefix(runtime: Runtime, prompt: Prompt, prefill: Prefill) -> None:
    """Leaves what stands ahead of the first segment in the prefix cache."""
    if prompt.spans:
        runtime.prefixes.keep(prompt.scope, prompt.tokens[: prompt.prefix], prefill.cache, prefill.provenance, None)


def run_trials(
    runtime: Runtime,
    cases: Iterable[tuple[Case, Reference]],
    settings: BlendSettings,
    record: Callable[[Case, Trial], Work[None]],
    *,
    with_answer: bool = True,
) -> Work[None]:
    """Records each as it ends. Answers that leave the reference's wait, to be decoded in a batch.

    Under `auto`, as in a server, each prompt starts from what those before it left in the prefix cache.
    """
    waiting: list[_Diverged] = []
    follow_each_other = settings.mode == "auto"
    for case, reference in cases:
        needed = runtime.pool.config.blocks_to_hold(len(case.prompt.tokens) + reference.limit)
        if len(waiting) == _BATCH or runtime.pool.free < 2 * needed or follow_each_other:
            yield from _finish(runtime, waiting, record)
            waiting = []
        found = yield from _compare(runtime, case, settings, reference, with_answer)
        if isinstance(found, Trial):
            yield from record(case, found)
        else:
            waiting.append(found)
    yield from _finish(runtime, waiting, record)
    if follow_each_other:
        runtime.prefixes.forget(Scope().tenant)


def follow(cache: BlockTable, start: int, tokens: Sequence[int], sparsity: Sparsity | None) -> Work[Tensor]:
    """The logits after each of the tokens, as decoding would give them."""
    if sparsity is None:
        return (yield from extend(cache, tokens, start, outputs=len(tokens)))
    decoder = Decoder(cache.pool, 1, sparsity)
    return torch.cat([decoder.step([Input(cache, token, at, True)]) for at, token in enumerate(tokens, start)]).cpu()


def _timed_prefill(runtime: Runtime, case: Case, settings: BlendSettings) -> Work[tuple[Prefill, float]]:
    if case.first_turn:
        earlier = yield from runtime.prefiller.prefill(case.first_turn, settings)
        with earlier.cache:
            runtime.prefixes.keep_turn(case.first_turn, settings, (), earlier.cache, earlier.provenance)
    started = time.perf_counter()
    prefill = yield from runtime.prefiller.prefill(case.prompt, settings)
    seconds = time.perf_counter() - started
    if settings.mode == "auto":
        runtime.prefixes.keep_turn(case.prompt, settings, (), prefill.cache, prefill.provenance)
    elif case.first_turn:  # no later trial may start from it
        runtime.prefixes.forget(case.prompt.scope.tenant)
    else:  # a server would have the system prompt, but each trial must do its own work on the segments
        keep_prefix(runtime, case.prompt, prefill)
    prefill.cache.states.release(but=len(case.prompt.tokens))
    return prefill, seconds


def _compare(
    runtime: Runtime, case: Case, settings: BlendSettings, reference: Reference, with_answer: bool
) -> Work[Trial | _Diverged]:
    prefill, seconds = yield from _timed_prefill(runtime, case, settings)
    model, logits, compared, start = runtime.model, prefill.logits, len(reference.log_probs), len(case.prompt.tokens)
    sparse = runtime.decodes_sparsely(settings, prefill.provenance, start + 1)
    if forced := reference.answer[: None if with_answer else compared][:-1]:
        prefill.cache.states.snapshots.add(start)
        later = yield from follow(prefill.cache, start, forced, runtime.sparsity if sparse else None)
        logits = torch.cat([logits, later])
    agrees = (logits.argmax(-1) == torch.tensor(reference.answer[: len(logits)])).tolist()
    answer = model.tokenizer.decode(reference.answer) if with_answer else ""
    trial = Trial(reference.kl(logits), sum(agrees[:compared]) / compared, answer, seconds, prefill.report.ratio)
    if all(agrees) or not with_answer:
        prefill.cache.release()
        return trial
    same = agrees.index(False)
    if model.geometry.is_hybrid:  # a state cannot be wound back
        prefill.cache.states.release(but=start)
        yield from extend_in_chunks(prefill.cache, reference.answer[:same], start)
    rest = Continuation(prefill.cache, start + same, logits[same, None].clone(), reference.limit - same, sparse)
    return _Diverged(case, trial, reference.answer[:same], rest)


def _finish(runtime: Runtime, waiting: Sequence[_Diverged], record: Callable[[Case, Trial], Work[None]]) -> Work[None]:
    if not waiting:
        return
    with ExitStack() as stack:
        for one in waiting:
            stack.enter_context(one.rest.cache)
        endings = yield from greedy_batch(runtime.model, [one.rest for one in waiting], runtime.sparsity)
    for one, tokens in zip(waiting, endings, strict=True):
        yield from record(one.case, replace(one.trial, answer=runtime.model.tokenizer.decode(one.shared + tokens)))
