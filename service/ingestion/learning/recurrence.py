"""Notices text that comes back in prompt after prompt. Its neighbours change, and that shows where a passage ends."""

from collections import deque
from collections.abc import Collection, Container, Iterator, Sequence
from functools import partial

from service.prompts.layout import Cut
from service.prompts.matching import Count, Matcher, Threshold, preamble_hash
from service.prompts.messages import Run
from storage.document import Passage
from storage.search.anchors import anchors_of

_SHORTEST = Threshold(64, 128)
_SURE_RUN = 96  # of the folded text, which lacks the white space
_REMEMBERED_CHARACTERS = 8_000_000
_QUESTION_CHARACTERS = 256
_NEAR_THE_END = 48

Space = tuple[str, int]
"""A tenant, and the number of one of its salts."""


class Recurrences:
    """Remembers lately seen text, in memory alone. Use it from one thread at a time."""

    def __init__(self) -> None:
        self._seen: deque[tuple[Space, Passage]] = deque()
        self._anchors: dict[tuple[Space, int], tuple[Passage, int]] = {}
        self._characters = 0

    def see(
        self, space: Space, texts: Sequence[str], unknown: Sequence[tuple[int, Run]], cut: Cut, count: Count
    ) -> list[Passage]:
        """The passages to learn among a prompt's unknown runs, each of which is given with its text's index."""
        runs = [(index, start, texts[index][start:end]) for index, (start, end) in unknown]
        runs = [(index, start, text) for index, start, text in runs if _SHORTEST.is_met(text, count)]
        found = Matcher(partial(self._anchored, space), count, sure_run=_SURE_RUN).find([text for _, _, text in runs])
        to_learn = []
        for (index, at, text), pieces in zip(runs, found, strict=True):
            earlier, whole = texts[:index], texts[index]
            opening = preamble_hash(earlier, whole[:at])
            for piece in pieces:
                start, end = at + piece.start, at + piece.end
                if index == len(texts) - 1 and end > len(whole) - _NEAR_THE_END:
                    # The question may have come back too. It must stay fresh, or there is nothing to probe with.
                    end = min(end, max(whole.rstrip().rfind("\n\n"), len(whole) - _QUESTION_CHARACTERS))
                if not _SHORTEST.is_met(whole[start:end], count):
                    continue
                follows_same_text = piece.start == 0 and piece.offset == 0 and piece.passage.opening == opening
                for segment in cut(whole[start:end]):
                    before = preamble_hash(earlier, whole[: start + segment.start]) if follows_same_text else None
                    to_learn.append(Passage(whole[start + segment.start : start + segment.end], opening=before))
            self._remember(space, Passage(text, opening=opening))
        return to_learn

    def forget(self, tenant: str) -> None:
        if any(space[0] == tenant for space, _ in self._seen):
            self._seen = deque((space, passage) for space, passage in self._seen if space[0] != tenant)
            self._anchors = {key: found for key, found in self._anchors.items() if key[0][0] != tenant}
            self._characters = sum(len(passage.text) for _, passage in self._seen)

    def _anchored(self, space: Space, hashes: Collection[int], _: Container[int]) -> Iterator[tuple[int, Passage, int]]:
        return ((anchor, *self._anchors[space, anchor]) for anchor in hashes if (space, anchor) in self._anchors)

    def _remember(self, space: Space, passage: Passage) -> None:
        self._seen.append((space, passage))
        self._characters += len(passage.text)
        for anchor, position in reversed(anchors_of(passage.text, _SURE_RUN)):
            self._anchors[space, anchor] = (passage, position)
        while self._characters > _REMEMBERED_CHARACTERS:
            space, oldest = self._seen.popleft()
            self._characters -= len(oldest.text)
            for anchor, _ in anchors_of(oldest.text, _SURE_RUN):
                if (space, anchor) in self._anchors and self._anchors[space, anchor][0] is oldest:
                    del self._anchors[space, anchor]
