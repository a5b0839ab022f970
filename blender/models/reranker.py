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
            folder = model_folder(name)
            source = transformers.AutoTokenizer.from_pretrained(folder)
            self._model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
                folder, dtype=torch.float32, use_safetensors=True, output_loading_info=True
            )
        if report["missing_keys"] or self._model.config.num_labels != 1:
            raise ModelError(f"The rerank model {name!r} is no cross-encoder with one score.")
        self.name = name
        self._device = device
        self._tokenizer = plain_tokenizer(source)
        self._window = window_of(self._model.config, source)
        self._has_types = "token_type_ids" in source.model_input_names
        self._model.to(device)

    def pair(self, query: str, text: str) -> Pair:
        """The query gets half of a window at most, and the text as many windows as it needs."""
        encodings = self._tokenizer.encode_batch([query, text], add_special_tokens=False)
        query_offsets, text_offsets = (encoding.offsets for encoding in encodings)
        query_offsets = query_offsets[: self._window // 2]
        room = self._window - len(query_offsets) - self._tokenizer.num_special_tokens_to_add(is_pair=True)
        parts = (_spanned(text, text_offsets[window]) for window in even_windows(len(text_offsets), room))
        return Pair(self._tokenizer.encode_batch([(_spanned(query, query_offsets), part) for part in parts]))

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
        rows = {"input_ids": window.ids}
        if self._has_types:
            rows["token_type_ids"] = window.type_ids
        inputs = {name: torch.tensor([row[: self._window]], device=self._device) for name, row in rows.items()}
        logit: torch.Tensor = self._model(**inputs).logits[0, 0]
        return logit


def _spanned(text: str, offsets: Sequence[tuple[int, int]]) -> str:
    """The text from the start of the first of these tokens to the end of the last."""
    return text[offsets[0][0] : offsets[-1][1]] if offsets else ""
