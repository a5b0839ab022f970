"""Full prefill's greedy answer to a prompt, which is slow to compute and so is kept on disk."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from blender.decoding.sparse import Sparsity
from blender.decoding.step import Input, step
from blender.model.model import Model
from blender.model.runner import extend
from blender.pool.cache import KVCache
from blender.prompt import Prompt
from storage.durable import write_atomically

KL_TOKENS = 20
ANSWER_TOKENS = 32


@dataclass(frozen=True)
class Reference:
    answer: list[int]
    """With its stop token, if it reached one."""
    log_probs: Tensor
    """[at most KL_TOKENS, vocabulary]: the distributions that the answer's first tokens were taken from."""


def greedy(
    model: Model, cache: KVCache, position: int, logits: Tensor, limit: int, sparsity: Sparsity | None = None
) -> tuple[list[int], Tensor]:
    """Continues from logits: [1, vocabulary] for `position`. Returns the tokens and the logits of each."""
    tokens, steps = [int(logits[-1].argmax())], [logits]
    for at in range(position, min(position + limit, model.geometry.window) - 1):
        if tokens[-1] in model.stop_tokens:
            break
        steps.append(step(model, [Input(cache, tokens[-1], at, bool(sparsity))], sparsity))
        tokens.append(int(steps[-1].argmax()))
    return tokens, torch.cat(steps)


class References:
    def __init__(self, folder: Path, fingerprint: str, dtype: str, build: Callable[[], Model]) -> None:
        """`build` makes the reference model, and is called only if an answer is missing."""
        self._folder, self._identity, self._build = folder, (fingerprint, dtype, KL_TOKENS, ANSWER_TOKENS), build
        self._model: Model | None = None

    def get(self, prompt: Prompt) -> Reference:
        name = hashlib.sha256(repr((self._identity, prompt.tokens)).encode()).hexdigest()
        path = self._folder / f"{name}.safetensors"
        if not path.exists():
            model = self._model = self._model or self._build()
            cache = KVCache.alone(model, len(prompt.tokens) + ANSWER_TOKENS)
            answer, logits = greedy(
                model, cache, len(prompt.tokens), extend(model, cache, prompt.tokens, 0), ANSWER_TOKENS
            )
            tensors = {"answer": torch.tensor(answer), "log_probs": logits[:KL_TOKENS].log_softmax(-1)}
            write_atomically(path, safetensors.torch.save(tensors))
        tensors = safetensors.torch.load_file(path)
        return Reference(tensors["answer"].tolist(), tensors["log_probs"])

    def release(self) -> None:
        """Frees the reference model's memory."""
        self._model = None
