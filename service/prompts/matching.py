"""Finds known passages, whole or in part, in a text.

Anchors propose where a passage may lie, and its characters are then compared. There is a bounded number of proposals
per anchor and of characters per proposal, so the time is linear in the text however many passages are known.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from service.prompts.messages import Piece
from storage.document import Passage
from storage.search.anchors import SURE_RUN, anchors_of, characters

Anchored = Callable[[Collection[int]], Iterable[tuple[int, Passage, int]]]
"""Gives the passages that have one of some anchors: the hash, the passage and the anchor's position in it."""

_SHORTEST_PART = 64  # of a passage; anything less is likely a stock phrase
_PLACES_PER_ANCHOR = 64


@dataclass(frozen=True)
class Matcher:
    anchored: Anchored
    collection: str | None = None
    """Where two passages match alike, the one from this collection is named."""
    sure_run: int = SURE_RUN

    def find(self, texts: Sequence[str]) -> list[list[Piece]]:
        """Each text's pieces, in order and not overlapping. Documents go before learned text, then longer matches."""
        places = defaultdict(list)
        for index, text in enumerate(texts):
            for anchor, position in anchors_of(text, self.sure_run):
                places[anchor].append((index, position))
        proposals: list[dict[tuple[Passage, int], None]] = [{} for _ in texts]
        for anchor, passage, offset in self.anchored(places) if places else ():
            for index, position in places[anchor][:_PLACES_PER_ANCHOR]:
                proposals[index][passage, position - offset] = None
        return [self._choose(text, proposed) for text, proposed in zip(texts, proposals, strict=True)]

    def _choose(self, text: str, proposals: Iterable[tuple[Passage, int]]) -> list[Piece]:
        def rank(piece: Piece) -> tuple[bool, int, bool, int]:
            passage = piece.passage
            foreign = passage.collection != self.collection
            return passage.collection is None, piece.start - piece.end, foreign, len(passage.text)

        codes, free, chosen = characters(text), np.ones(len(text), dtype=bool), []
        found = [piece for passage, origin in proposals for piece in _common_runs(codes, passage, origin)]
        for piece in sorted(found, key=rank):
            for start, end in _true_runs(free[piece.start : piece.end], SURE_RUN):
                part = piece.within(piece.start + start, piece.start + end)
                if end - start >= min(_SHORTEST_PART, len(piece.passage.text)):
                    part = _without_strays(part)
                    free[part.start : part.end] = False
                    chosen.append(part)
        return sorted(chosen, key=lambda piece: piece.start)


def _common_runs(codes: np.ndarray, passage: Passage, origin: int) -> Iterator[Piece]:
    """Where the text agrees with a passage that is laid over it from `origin` on."""
    low, high = max(0, origin), min(len(codes), origin + len(passage.text))
    same = codes[low:high] == characters(passage.text[low - origin : high - origin])
    for start, end in _true_runs(same, SURE_RUN):
        yield Piece(low + start, low + end, passage, low + start - origin)


def _true_runs(flags: np.ndarray, shortest: int) -> list[list[int]]:
    if np.count_nonzero(flags) < shortest:
        return []
    runs = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    found: list[list[int]] = runs[runs[:, 1] - runs[:, 0] >= shortest].tolist()
    return found


def _without_strays(piece: Piece, reach: int = 16) -> Piece:
    """Drops a few characters of a neighbouring line that agree by chance, so that they are free for their own match."""
    text, start, end = piece.text, piece.start, piece.end
    if piece.offset:
        start += text.rfind("\n", 0, reach) + 1
    if piece.offset + len(text) < len(piece.passage.text) and (cut := text.find("\n", len(text) - reach)) > 0:
        end = piece.start + cut
    return piece.within(start, end)


def preamble_hash(earlier: Sequence[str], text: str) -> str:
    """A hash of all that a prompt holds up to some place: the earlier messages' texts, and this one's so far."""
    return xxhash.xxh3_128_hexdigest("\0".join([*earlier, text]).encode())
