"""One prefill, compared with its reference."""

import time
from dataclasses import dataclass

import torch

from blender.blender import Blender
from blender.evaluation.reference import ANSWER_TOKENS, Reference, greedy
from blender.model.runner import extend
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
    model, start, started = blender.model, len(prompt.tokens), time.perf_counter()
    prefill = blender.prefill(prompt, settings)
    seconds = time.perf_counter() - started

    logits, compared = prefill.logits, len(reference.log_probs)
    if forced := reference.answer[: None if with_answer else compared][:-1]:
        logits = torch.cat([logits, extend(model, prefill.cache, forced, start, outputs=len(forced))])
    gap = reference.log_probs - logits[:compared].log_softmax(-1)
    kl = float((reference.log_probs.exp() * gap).sum(-1).mean())
    agrees = (logits.argmax(-1) == torch.tensor(reference.answer[: len(logits)])).tolist()

    # The greedy answer is the reference's up to their first difference, so only the rest needs decoding.
    answer = reference.answer if with_answer else []
    if with_answer and not all(agrees):
        same = agrees.index(False)
        answer = answer[:same] + greedy(model, prefill.cache, start + same, logits[same, None], ANSWER_TOKENS - same)[0]
    return Trial(kl, sum(agrees[:compared]) / compared, model.tokenizer.decode(answer), seconds, prefill.report.ratio)
