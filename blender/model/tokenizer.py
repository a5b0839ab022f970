"""The model's tokenizer and chat template."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import tokenizers
import transformers

from blender.errors import ModelError
from blender.model.checkpoint import loading


@dataclass(frozen=True)
class Encoding:
    """Token ids, and the range of characters that each came from."""

    ids: list[int]
    ranges: list[tuple[int, int]]


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, name: str) -> None:
        with loading(name):
            self._source = transformers.AutoTokenizer.from_pretrained(name)
            definition = self._source.backend_tokenizer.to_str()
        if not self._source.chat_template:
            raise ModelError(f"The model {name!r} has no chat template. Use its instruction-tuned version.")
        self._marked, self._plain = (tokenizers.Tokenizer.from_str(definition) for _ in range(2))
        for backend in (self._marked, self._plain):
            backend.no_truncation()
            backend.no_padding()
        self._plain.encode_special_tokens = True
        controls = [token.content for token in self._marked.get_added_tokens_decoder().values() if token.special]
        self.control_pattern = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))) or "(?!)")
        self.end_token: int | None = self._source.eos_token_id

    def vocabulary(self) -> dict[str, int]:
        return dict(self._marked.get_vocab())

    def encode(self, text: str, *, controls: bool = False) -> Encoding:
        """A control token's spelling is ordinary text unless `controls` is set."""
        backend = self._marked if controls else self._plain
        (encoding,) = backend.encode_batch([text], add_special_tokens=False)  # unlike `encode`, it releases the GIL
        return Encoding(encoding.ids, encoding.offsets)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._marked.decode(list(ids)))

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        """The chat template's text, up to where the assistant's answer starts."""
        conversation = [dict(message) for message in messages]
        return str(self._source.apply_chat_template(conversation, tokenize=False, add_generation_prompt=True))
