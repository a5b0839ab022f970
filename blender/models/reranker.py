"""A cross-encoder, which reads a query and a text together and scores how well they fit. Stock transformers runs it."""

from collections.abc import Sequence
from dataclasses import dataclass

import tokenizers
import torch
import transformers

from blender.errors import ModelError, loading
from blender.models.embedder import even_windows, model_folder, plain_tokenizer, window_of
from blender.work import Work


@dataclass(frozen=True)
class Pair:
    """The query with each window of a text."""

    windows: Sequence[tokenizers.Encoding]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.windows))


class Reranker:
    """Any thread may make pairs. The thread that loaded it scores them."""

    def __init__(self, name: str, device: torch.device) -> None:
        with loading(name):
            source = transformers.AutoTokenizer.from_pretrained(folder := model_folder(name))
            self._model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
                folder, dtype=torch.float32, use_safetensors=True, output_loading_info=True
            )
        if report["missing_keys"] or self._model.config.num_labels != 1:
            raise ModelError(f"The rerank model {name!r} is no cross-encoder with one score.")
        self.name, self._device, self._tokenizer = name, device, plain_tokenizer(source)
        self._window = window_of(self._model.config, source)
        self._has_types = "token_type_ids" in source.model_input_names
        self._model.to(device)

    def pair(self, query: str, text: str) -> Pair:
        """The query gets half of a window at most, and the text as many windows as it needs."""
        asked, read = (one.offsets for one in self._tokenizer.encode_batch([query, text], add_special_tokens=False))
        asked = asked[: self._window // 2]
        room = self._window - len(asked) - self._tokenizer.num_special_tokens_to_add(is_pair=True)
        parts = (_spanned(text, read[own]) for own in even_windows(len(read), room))
        return Pair(self._tokenizer.encode_batch([(_spanned(query, asked), part) for part in parts]))

    def knows(self, word: str) -> bool:
        """Whether its vocabulary has the word, rather than pieces to spell it with."""
        return len(self._tokenizer.encode(f" {word}", add_special_tokens=False).ids) == 1

    def score(self, pairs: Sequence[Pair]) -> Work[list[float]]:
        """From 0 to 1."""
        logits = yield from self.logits(pairs)
        return torch.tensor(logits).sigmoid().tolist()

    def logits(self, pairs: Sequence[Pair]) -> Work[list[float]]:
        """Each by its best window."""
        best = []
        for pair in pairs:
            logits = []
            for window in pair.windows:
                yield None
                logits.append(self._forward(window))
            best.append(float(torch.stack(logits).max()))
        return best

    @torch.inference_mode()
    def _forward(self, window: tokenizers.Encoding) -> torch.Tensor:
        given = {"input_ids": window.ids} | ({"token_type_ids": window.type_ids} if self._has_types else {})
        inputs = {name: torch.tensor([own[: self._window]], device=self._device) for name, own in given.items()}
        logit: torch.Tensor = self._model(**inputs).logits[0, 0]
        return logit


def _spanned(text: str, tokens: Sequence[tuple[int, int]]) -> str:
    return text[tokens[0][0] : tokens[-1][1]] if tokens else ""
