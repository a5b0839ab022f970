"""A sentence-embedding model in the layout of sentence-transformers, run by stock transformers."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import huggingface_hub
import numpy as np
import tokenizers
import torch
import transformers
import xxhash

from blender.errors import ModelError, loading
from blender.hub import go_offline_if_unreachable
from blender.work import Work

Role = Literal["query", "passage", "text"]
Windows = list[list[int]]

_FILES = ["*.json", "*.txt", "*.model", "model*.safetensors"]
_POOLINGS = {"mean": "mean_tokens", "cls": "cls_token", "lasttoken": "lasttoken"}  # newer and older configs' names
_LONGEST_WINDOW = 512
_OVERLAP = 32
_TOKENS_A_STEP = 1024


def model_folder(name: str) -> Path:
    transformers.logging.disable_progress_bar()
    go_offline_if_unreachable(name)
    return Path(name if Path(name).is_dir() else huggingface_hub.snapshot_download(name, allow_patterns=_FILES))


def plain_tokenizer(source: Any) -> tokenizers.Tokenizer:
    """It neither cuts nor pads, and users' text stays text."""
    tokenizer = tokenizers.Tokenizer.from_str(source.backend_tokenizer.to_str())
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True
    return tokenizer


def window_of(config: Any, tokenizer: Any) -> int:
    """The most tokens that the model is given at once."""
    positions = getattr(config, "max_position_embeddings", _LONGEST_WINDOW)
    if config.model_type != "bert":
        positions -= 2  # RoBERTa and its like keep two for themselves
    return int(min(tokenizer.model_max_length, positions, _LONGEST_WINDOW))


def even_windows(tokens: int, room: int) -> list[slice]:
    """They cover all of the tokens, are about equally long, and overlap a little."""
    overlap = min(_OVERLAP, room // 4)
    count = max(1, math.ceil((tokens - overlap) / (room - overlap)))
    step = max(1, math.ceil((tokens - overlap) / count))
    return [slice(n * step, (n + 1) * step + overlap) for n in range(count)]


class Embedder:
    """Any thread may cut texts into windows. The thread that loaded it runs them."""

    def __init__(self, name: str, device: torch.device) -> None:
        with loading(name):
            folder = model_folder(name)
            source = transformers.AutoTokenizer.from_pretrained(folder)
            self._model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32, use_safetensors=True)
            pooling = _settings(folder / "1_Pooling/config.json") or {"pooling_mode_mean_tokens": True}
            prompts = _settings(folder / "config_sentence_transformers.json").get("prompts") or {}
            trained_for = _settings(folder / "sentence_bert_config.json").get("max_seq_length") or _LONGEST_WINDOW
        modes = _pooling_modes(pooling)
        if len(modes) != 1 or modes[0] not in _POOLINGS.values() or any(folder.glob("*_Dense")):
            raise ModelError(f"The embedding model {name!r} does not end in mean, first-token or last-token pooling.")
        self._pooling = modes[0]
        self._device = device
        self._tokenizer = plain_tokenizer(source)
        self._unknown = source.unk_token_id
        if "e5-" in Path(name).name.lower() and not any(prompts.values()):  # only its model card names them
            prompts = {"query": "query: ", "passage": "passage: "}
        self._prefixes = {"query": prompts.get("query"), "passage": prompts.get("passage") or prompts.get("document")}
        self._window = min(trained_for, window_of(self._model.config, source))
        digest = xxhash.xxh3_64(json.dumps([self._pooling, self._prefixes, self._window]).encode())
        for part, weight in sorted(self._model.named_parameters()):
            if "pooler" not in part:  # it is unused, and random if the checkpoint lacks it
                digest.update(weight.detach().contiguous().numpy())
        self.fingerprint = int.from_bytes(digest.digest(), signed=True)
        self._model.to(device)
        self.dimensions = self._forward(self.windows("A trial.", "text")).shape[1]

    def windows(self, text: str, role: Role, subject: str | None = None) -> Windows:
        """The subject opens each window, and takes at most a quarter of it."""
        texts = [text, self._prefixes.get(role) or "", subject or ""]
        encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False)
        ids, prefix_ids, subject_ids = (encoding.ids for encoding in encodings)
        # A sample shows which special tokens stand before a text, and which after it.
        sample = self._tokenizer.encode("a")
        text_start = sample.special_tokens_mask.index(0)
        text_end = text_start + sample.special_tokens_mask.count(0)
        head = sample.ids[:text_start] + prefix_ids + subject_ids[: self._window // 4]
        tail = sample.ids[text_end:]
        windows = even_windows(len(ids), self._window - len(head) - len(tail))
        return [(head + ids[window] + tail) or sample.ids for window in windows]

    def knows(self, word: str) -> bool:
        """Whether its vocabulary has the word, rather than pieces to spell it with."""
        ids = self._tokenizer.encode(f" {word}", add_special_tokens=False).ids
        most_tokens = 1 + len(word) if len(word) <= 2 else 1
        return self._unknown not in ids and len(ids) <= most_tokens

    def embed(self, texts: Sequence[Windows]) -> Work[list[np.ndarray]]:
        """Each text's unit vectors: [windows, dimensions]."""
        windows = [window for text in texts for window in text]
        waiting = sorted(range(len(windows)), key=lambda index: len(windows[index]))
        vectors = np.empty((len(windows), self.dimensions), np.float32)
        while waiting:
            batch = [waiting.pop()]
            longest = len(windows[batch[0]])
            # Padding is computed too, so only windows of nearly one length go together.
            while (
                waiting
                and (len(batch) + 1) * longest <= _TOKENS_A_STEP
                and len(windows[waiting[-1]]) > 0.9 * longest - 8
            ):
                batch.append(waiting.pop())
            vectors[batch] = self._forward([windows[index] for index in batch])
            yield None
        ends = np.cumsum([len(text) for text in texts])
        return np.split(vectors, ends)[:-1]

    @torch.inference_mode()
    def _forward(self, windows: Windows) -> np.ndarray:
        lengths = torch.tensor([len(window) for window in windows], device=self._device)
        longest = max(map(len, windows))
        padding = self._model.config.pad_token_id or 0
        ids = torch.tensor([window + [padding] * (longest - len(window)) for window in windows], device=self._device)
        mask = torch.arange(longest, device=self._device) < lengths[:, None]
        states = self._model(input_ids=ids, attention_mask=mask.long()).last_hidden_state
        if self._pooling == "mean_tokens":
            pooled = (states * mask[..., None]).sum(1)
        else:
            position = lengths - 1 if self._pooling == "lasttoken" else 0
            pooled = states[torch.arange(len(windows)), position]
        return torch.nn.functional.normalize(pooled).cpu().numpy()


def _pooling_modes(pooling: dict[str, Any]) -> list[str]:
    """By their older names. An older config has a flag for each mode, and a newer one names its mode."""
    modes = [key.removeprefix("pooling_mode_") for key, is_on in pooling.items() if is_on and "pooling_mode_" in key]
    named = pooling.get("pooling_mode")
    if isinstance(named, str):
        modes.append(_POOLINGS.get(named, named))
    return modes


def _settings(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}
