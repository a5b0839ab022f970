"""Turns an answer's tokens into text that is safe to send: whole characters, and no part of a stop string."""

from collections.abc import Sequence

from blender.tokenizer.tokenizer import Tokenizer


class TextStream:
    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        before: Sequence[int] = (),
        tags: Sequence[str] = (),
        least: int = 0,
    ) -> None:
        """`before` and `tags` are as for the detokenizer. The first `least` tokens complete no stop string."""
        self.stopped: str | None = None
        """The stop string that has ended it."""
        self._detokenizer, self._stops = tokenizer.detokenizer(before, tags), stops
        self._held, self._least = "", least

    def add(self, token: int) -> str:
        text = self._detokenizer.add(token)
        self._least -= 1
        return text and self._release(text, final=False)

    def finish(self) -> str:
        return "" if self.stopped else self._release(self._detokenizer.rest(), final=True)

    def _release(self, text: str, *, final: bool) -> str:
        seen, text = len(self._held), self._held + text
        starts = ((text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stops if self._least < 0)
        if found := [(at, stop) for at, stop in starts if at >= 0]:
            end, self.stopped = min(found)
            return text[:end]
        partial = (i for i in range(len(text)) if not final and any(stop.startswith(text[i:]) for stop in self._stops))
        safe = next(partial, len(text))
        self._held = text[safe:]
        return text[:safe]
