"""Full prefill's greedy answer to a prompt, which is slow to compute and so is kept on disk."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from blender.kvcache.block_table import BlockTable
from blender.kvcache.pool import KVCacheConfig, Pool
from blender.method.divergence import Likeliest, divergences, pooled
from blender.models.model import Model
from blender.prompt import Prompt
from blender.runner import extend, extend_in_chunks
from blender.specs import blocks_for
from blender.work import Work, aside, finish
from service.measure.settings import ANSWER_TOKENS
from service.measure.trials.greedy import Continuation, greedy_batch
from storage.durable import write_atomically

KL_TOKENS = 20
_BATCH = 16
_BATCH_TOKENS = 32_000  # of the prompts that are answered together, if they differ in their contexts

Context = tuple[int, ...]


@dataclass(frozen=True)
class Reference:
    answer: list[int]
    """With its stop token, if it reached one."""
    log_probs: Tensor
    """[at most KL_TOKENS, vocabulary]: the distributions that the answer's first tokens were taken from."""
    tokens: Tensor | None = None
    """If those are pooled, the likeliest tokens."""
    limit: int = ANSWER_TOKENS
    """The most tokens that the answer could have had."""
    is_own: bool = False
    """Whether the model that is measured computed it, in the same dtype."""

    def kl(self, logits: Tensor) -> float:
        """Mean per token. logits: [tokens, vocabulary], along the answer."""
        logits = logits[: len(self.log_probs)]
        if self.tokens is not None:
            logits = pooled(logits, self.tokens)
        return float(divergences(self.log_probs, logits).mean())


class References:
    def __init__(
        self,
        folder: Path,
        fingerprint: str,
        dtype: str,
        build: Callable[[], Model],
        likeliest: int | None = None,
        *,
        answer_tokens: int = ANSWER_TOKENS,
        is_own: bool = False,
    ) -> None:
        """`build` makes the reference model, and is called only if an answer is missing.

        With `likeliest` it keeps only so many tokens of a distribution, and no more of an answer than KL needs.
        `is_own` says that `build` gives the model that is measured.
        """
        self._folder = folder
        self._build = build
        self._likeliest = likeliest
        self._limit = KL_TOKENS if likeliest else answer_tokens
        self._is_own = is_own
        self.identity: tuple[object, ...] = (fingerprint, dtype, KL_TOKENS, self._limit)
        if likeliest:
            self.identity += (likeliest,)
        self._model: Model | None = None

    def _path(self, prompt: Prompt) -> Path:
        name = hashlib.sha256(repr((self.identity, prompt.tokens)).encode()).hexdigest()
        return self._folder / f"{name}.safetensors"

    def missing(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        return [prompt for prompt in prompts if not self._path(prompt).exists()]

    def get(self, prompt: Prompt) -> Reference:
        finish(self.prepare([prompt]))
        tensors = safetensors.torch.load_file(self._path(prompt))
        return Reference(
            answer=tensors["answer"].tolist(),
            log_probs=tensors["log_probs"],
            tokens=tensors.get("tokens"),
            limit=self._limit,
            is_own=self._is_own,
        )

    def prepare(
        self, prompts: Sequence[Prompt], advance: Callable[[int], None] = lambda _: None, pool: Pool | None = None
    ) -> Work[None]:
        """Computes those that are missing, with one prefill for each context. `advance` hears how many are done.

        It works in the `pool`, if that is the reference model's.
        """
        for group in self._groups(self.missing(prompts)):
            if self._model is None:
                self._model = self._build()
            model = self._model
            config = KVCacheConfig(model)
            contexts = dict.fromkeys(prompt.context for prompt in group)
            rest = max(len(prompt.tokens) - len(prompt.context) for prompt in group)
            answer_blocks = len(config.groups) * (blocks_for(rest + self._limit) + 1) + 2 * config.state_blocks
            context_blocks = sum(config.blocks_to_hold(len(context)) for context in contexts)
            needed = context_blocks + answer_blocks * min(_BATCH, len(group))
            used = pool if pool and pool.config.model is model else Pool(config, needed)
            with ExitStack() as stack:
                shared = {context: stack.enter_context(BlockTable(used)) for context in contexts}
                for context, cache in shared.items():
                    yield from extend_in_chunks(cache, context, 0)
                size = min(_BATCH, max(1, used.free // answer_blocks))
                for first in range(0, len(group), size):
                    batch = group[first : first + size]
                    yield from self._answer(model, shared, batch)
                    advance(len(batch))

    def _groups(self, prompts: Sequence[Prompt]) -> Iterator[list[Prompt]]:
        """Each context's prompts. Long answers cost more than their prefill, so then several contexts fill a batch."""
        by_context = defaultdict(list)
        for prompt in prompts:
            by_context[prompt.context].append(prompt)
        group: list[Prompt] = []
        tokens = 0
        for context, on_context in by_context.items():
            is_full = len(group) + len(on_context) > _BATCH or tokens + len(context) > _BATCH_TOKENS
            if group and (is_full or self._limit <= ANSWER_TOKENS):
                yield group
                group = []
                tokens = 0
            group += on_context
            tokens += len(context)
        if group:
            yield group

    def _answer(self, model: Model, shared: Mapping[Context, BlockTable], prompts: Sequence[Prompt]) -> Work[None]:
        steps: list[list[dict[str, Tensor]]] = [[] for _ in prompts]

        def observe(row: int, logits: Tensor) -> None:
            if len(steps[row]) >= KL_TOKENS:
                return
            if self._likeliest:
                steps[row].append(vars(Likeliest.of(logits, self._likeliest)))
            else:
                steps[row].append({"log_probs": logits.log_softmax(-1)})

        with ExitStack() as stack:
            batch = []
            for prompt in prompts:
                known = len(prompt.context)
                cache = stack.enter_context(shared[prompt.context].fork(known))
                logits = yield from extend(cache, prompt.tokens[known:], known)
                batch.append(Continuation(cache, len(prompt.tokens), logits, self._limit))
            answers = yield from greedy_batch(model, batch, observe=observe)
        for prompt, answer, observed in zip(prompts, answers, steps, strict=True):
            tensors = {name: torch.cat([step[name] for step in observed]) for name in observed[0]}
            content = safetensors.torch.save(tensors | {"answer": torch.tensor(answer)})
            yield from aside(partial(write_atomically, self._path(prompt), content))

    def release(self) -> None:
        """Frees the reference model's memory."""
        self._model = None
