"""One prefill, compared with its reference."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from blender.blender import Blender, Prefill
from blender.decoding.sparse import Sparsity
from blender.decoding.step import Input, step
from blender.evaluation.reference import ANSWER_TOKENS, Reference, greedy
from blender.model.model import Model
from blender.model.runner import extend
from blender.pool.cache import KVCache
from blender.prompt import Prompt
from blender.settings import BlendSettings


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


def precompute_all(blender: Blender, prompt: Prompt) -> None:
    for span in prompt.spans:
        blender.precompute(prompt.scope, span.segment)


def run_trial(
    blender: Blender, prompt: Prompt, settings: BlendSettings, reference: Reference, *, with_answer: bool = True
) -> Trial:
    started = time.perf_counter()
    prefill = blender.prefill(prompt, settings)
    seconds, start = time.perf_counter() - started, len(prompt.tokens)
    sparsity = blender.sparsity if blender.decodes_sparsely(settings, start + 1) else None
    with prefill.cache:
        kl, agreement, answer = _compare(blender.model, prefill, start, reference, sparsity, with_answer)
    return Trial(kl, agreement, blender.model.tokenizer.decode(answer), seconds, prefill.report.ratio)


def follow(model: Model, cache: KVCache, start: int, tokens: Sequence[int], sparsity: Sparsity | None) -> Tensor:
    """The logits after each of the tokens, as decoding would give them."""
    if sparsity is None:
        return extend(model, cache, tokens, start, outputs=len(tokens))
    return torch.cat([step(model, [Input(cache, token, at, True)], sparsity) for at, token in enumerate(tokens, start)])


def _compare(
    model: Model, prefill: Prefill, start: int, reference: Reference, sparsity: Sparsity | None, with_answer: bool
) -> tuple[float, float, list[int]]:
    logits, compared = prefill.logits, len(reference.log_probs)
    if forced := reference.answer[: None if with_answer else compared][:-1]:
        logits = torch.cat([logits, follow(model, prefill.cache, start, forced, sparsity)])
    gap = reference.log_probs - logits[:compared].log_softmax(-1)
    kl = float((reference.log_probs.exp() * gap).sum(-1).mean())
    agrees = (logits.argmax(-1) == torch.tensor(reference.answer[: len(logits)])).tolist()

    # The greedy answer is the reference's up to their first difference, so only the rest needs decoding.
    answer = reference.answer if with_answer else []
    if with_answer and not all(agrees):
        same = agrees.index(False)
        rest, _ = greedy(model, prefill.cache, start + same, logits[same, None], ANSWER_TOKENS - same, sparsity)
        answer = answer[:same] + rest
    return kl, sum(agrees[:compared]) / compared, answer
