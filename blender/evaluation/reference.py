"""Full prefill's greedy answer to a prompt, which is slow to compute and so is kept on disk."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from blender.decoding import decode
from blender.model.cache import KVCache
from blender.model.model import Model
from blender.model.runner import extend, no_pulse
from blender.prompt import Prompt
from blender.settings import Sampling
from storage.durable import write_atomically

KL_TOKENS = 20
ANSWER_TOKENS = 32


@dataclass(frozen=True)
class Reference:
    answer: list[int]
    """With its stop token, if it reached one."""
    log_probs: Tensor
    """[at most KL_TOKENS, vocabulary]: the distributions that the answer's first tokens were taken from."""


def greedy(model: Model, cache: KVCache, position: int, logits: Tensor, limit: int) -> tuple[list[int], Tensor]:
    """Continues from logits: [1, vocabulary] for `position`. Returns the tokens and the logits of each."""
    tokens, steps = zip(*decode(model, cache, position, logits, Sampling(limit, temperature=0), no_pulse), strict=True)
    return list(tokens), torch.cat(steps)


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
            cache = KVCache(model, len(prompt.tokens))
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
