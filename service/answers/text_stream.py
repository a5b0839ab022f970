"""Turns an answer's tokens into text that is safe to send: whole characters, and no part of a stop string."""

from collections.abc import Sequence

from blender.model.tokenizer import Tokenizer


class TextStream:
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], before: Sequence[int] = ()) -> None:
        """`before` has the last tokens of a text that the answer continues."""
        self.stopped = False
        self._detokenizer, self._stops = tokenizer.detokenizer(before), stops
        self._held = ""

    def add(self, token: int) -> str:
        text = self._detokenizer.add(token)
        return text and self._release(text, final=False)

    def finish(self) -> str:
        return "" if self.stopped else self._release(self._detokenizer.rest(), final=True)

    def _release(self, text: str, *, final: bool) -> str:
        text = self._held + text
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(found)]
        partial = (i for i in range(len(text)) if not final and any(stop.startswith(text[i:]) for stop in self._stops))
        safe = next(partial, len(text))
        self._held = text[safe:]
        return text[:safe]
