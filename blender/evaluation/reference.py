"""Full prefill's greedy answer to a prompt, which is slow to compute and so is kept on disk."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from blender.evaluation.greedy import Continuation, greedy_batch
from blender.kvcache.block_table import BlockTable
from blender.kvcache.pool import KVCacheConfig, Pool
from blender.models.model import Model
from blender.prompt import Prompt
from blender.runner import extend
from blender.work import finish
from storage.durable import write_atomically

KL_TOKENS = 20
ANSWER_TOKENS = 32
_BATCH = 16


@dataclass(frozen=True)
class Reference:
    answer: list[int]
    """With its stop token, if it reached one."""
    log_probs: Tensor
    """[at most KL_TOKENS, vocabulary]: the distributions that the answer's first tokens were taken from."""


def divergences(reference: Tensor, logits: Tensor) -> Tensor:
    """Each row's KL from the reference's distribution. Both are logits or log probabilities: [rows, vocabulary]."""
    log_probs = reference.log_softmax(-1)
    return (log_probs.exp() * (log_probs - logits.log_softmax(-1))).sum(-1)


class References:
    def __init__(self, folder: Path, fingerprint: str, dtype: str, build: Callable[[], Model]) -> None:
        """`build` makes the reference model, and is called only if an answer is missing."""
        self._folder, self._identity, self._build = folder, (fingerprint, dtype, KL_TOKENS, ANSWER_TOKENS), build
        self._model: Model | None = None

    def _path(self, prompt: Prompt) -> Path:
        name = hashlib.sha256(repr((self._identity, prompt.tokens)).encode()).hexdigest()
        return self._folder / f"{name}.safetensors"

    def missing(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        return [prompt for prompt in prompts if not self._path(prompt).exists()]

    def get(self, prompt: Prompt) -> Reference:
        self.prepare([prompt])
        tensors = safetensors.torch.load_file(self._path(prompt))
        return Reference(tensors["answer"].tolist(), tensors["log_probs"])

    def prepare(self, prompts: Sequence[Prompt], advance: Callable[[int], None] = lambda _: None) -> None:
        """Computes those that are missing, with one prefill for each context. `advance` hears how many are done."""
        by_context = defaultdict(list)
        for prompt in self.missing(prompts):
            by_context[prompt.context].append(prompt)
        for context, alike in by_context.items():
            model = self._model = self._model or self._build()
            config, rest = KVCacheConfig(model), max(len(prompt.tokens) for prompt in alike) - len(context)
            answering = min(_BATCH, len(alike)) * config.blocks_to_hold(rest + ANSWER_TOKENS)
            shared = BlockTable(Pool(config, config.blocks_to_hold(len(context)) + answering))
            if context:
                finish(extend(shared, context, 0, outputs=0))
            for first in range(0, len(alike), _BATCH):
                self._answer(model, shared, len(context), batch := alike[first : first + _BATCH])
                advance(len(batch))

    def _answer(self, model: Model, shared: BlockTable, known: int, prompts: Sequence[Prompt]) -> None:
        with ExitStack() as stack:
            batch = []
            for prompt in prompts:
                cache = stack.enter_context(shared.fork(known))
                logits = finish(extend(cache, prompt.tokens[known:], known))
                batch.append(Continuation(cache, len(prompt.tokens), logits, ANSWER_TOKENS))
            for prompt, (answer, logits) in zip(prompts, greedy_batch(model, batch), strict=True):
                tensors = {"answer": torch.tensor(answer), "log_probs": logits[:KL_TOKENS].log_softmax(-1)}
                write_atomically(self._path(prompt), safetensors.torch.save(tensors))

    def release(self) -> None:
        """Frees the reference model's memory."""
        self._model = None
