"""Turns an answer's tokens into text as they come."""

from collections.abc import Collection, Sequence

import tokenizers
from tokenizers.decoders import DecodeStream


class Detokenizer:
    """It gives whole characters only. A token's text can depend on those before it, as with a leading space."""

    def __init__(self, backend: tokenizers.Tokenizer, unspoken: Collection[int], before: Sequence[int]) -> None:
        self._backend, self._unspoken = backend, unspoken
        spoken = [token for token in before if token not in unspoken]
        while backend.decode(spoken).endswith("\ufffd"):  # the stream would hold all that text back, and then give it
            spoken.pop()
        self._stream = DecodeStream(spoken)
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        if token in self._unspoken:
            return ""
        self._pending.append(token)
        try:
            text: str | None = self._stream.step(self._backend, token)
        except Exception:  # its only kind. A stray byte has made a byte-fallback decoder spell earlier text anew.
            self._stream, text = DecodeStream(), self.rest()
        if text:
            self._pending = []
        return text or ""

    def rest(self) -> str:
        """What is held back, with U+FFFD for a character that was not completed."""
        return str(self._backend.decode(self._pending, skip_special_tokens=False))
