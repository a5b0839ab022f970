"""Finds known passages, whole or in part, in a text.

Anchors propose where a passage may lie, and its characters are then compared, both without white space and escapes.
A text with line numbers is also tried without them. There is a bounded number of proposals per anchor and of
characters per proposal, so the time is linear in the text however many passages are known.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from service.prompts.messages import Piece
from service.prompts.numbering import without_line_numbers
from storage.document import Passage
from storage.search.anchors import GRAM, SURE_RUN, anchors_of, dense_grams
from storage.search.folding import Folded, fold

Anchored = Callable[[Collection[int], Container[int]], Iterable[tuple[int, Passage, int]]]
"""As `PassageIndex.anchored`, for some spaces."""
Count = Callable[[str], int]
"""Gives a text's number of tokens."""

_PLACES_PER_ANCHOR = 64
_REACH = 16  # how many characters may agree by chance at the end of a run


@dataclass(frozen=True)
class Threshold:
    """A length in tokens. A text with enough characters need not be tokenised to pass it."""

    tokens: int
    characters: int

    def is_met(self, text: str, count: Count) -> bool:
        return len(text) >= self.characters or count(text) >= self.tokens


_SHORTEST_PART = Threshold(32, 64)  # of a passage; anything less is likely a stock phrase


@dataclass(frozen=True)
class Matcher:
    anchored: Anchored
    count: Count
    collections: Collection[str] = ()
    """Those that the request names."""
    salt: str = ""
    sure_run: int = SURE_RUN

    def find(self, texts: Sequence[str]) -> list[list[Piece]]:
        """Each text's pieces, in order and not overlapping. Documents go before learned text, then longer matches."""
        views = [  # each text, and if it has line numbers also the same without them
            (index, view)
            for index, text in enumerate(texts)
            for view in dict.fromkeys([text, without_line_numbers(text)])
        ]
        folded_views = [fold(view) for _, view in views]
        found: list[list[Piece]] = [[] for _ in texts]
        for (index, view), folded, proposed in zip(views, folded_views, self._proposals(folded_views), strict=True):
            for passage, origins in proposed.items():
                for piece in self._pieces(view, folded, passage, origins):
                    found[index].append(_with_numbers(piece, texts[index]))
        return [self._choose(text, pieces) for text, pieces in zip(texts, found, strict=True)]

    def _proposals(self, texts: Sequence[Folded]) -> list[dict[Passage, dict[int, None]]]:
        """For each text, the passages that it may have, and where each would start."""
        places = defaultdict(list)
        dense_anchors = set()  # each stands for so many tokens that one is enough
        for index, text in enumerate(texts):
            dense = dense_grams(text.codes)
            for anchor, position in anchors_of(text, self.sure_run):
                places[anchor].append((index, position))
                if dense[position]:
                    dense_anchors.add(anchor)
        proposals: list[dict[Passage, dict[int, None]]] = [defaultdict(dict) for _ in texts]
        if not places:
            return proposals
        for anchor, passage, offset in self.anchored(places, dense_anchors):
            for index, position in places[anchor][:_PLACES_PER_ANCHOR]:
                proposals[index][passage][position - offset] = None
        return proposals

    def _pieces(self, text: str, folded: Folded, passage: Passage, origins: Iterable[int]) -> Iterator[Piece]:
        """Another salt's document matches only whole, since the place where a match ends tells of its text."""
        foreign = passage.collection not in self.collections
        only_whole = foreign and passage.salt not in (None, "", self.salt)
        return (replace(piece, foreign=foreign) for piece in _common_runs(text, folded, passage, origins, only_whole))

    def confine(self, piece: Piece, is_in_prompt: Callable[[str], bool]) -> Piece:
        """A foreign passage's KV serves only if the prompt has every line that it was computed behind.

        Any other piece becomes a passage of its own, which is learned. So does a part of a document under another
        salt, or the rest of that document would be computed under this one.
        """
        if not piece.foreign:
            return piece
        passage = piece.passage
        lacks_start = not all(is_in_prompt(line.strip()) for line in passage.text[: piece.offset].splitlines())
        lacks_end = passage.salt not in (None, self.salt) and len(piece.text) < len(passage.text.strip())
        return piece.as_sent() if lacks_start or lacks_end else piece

    def _choose(self, text: str, found: Iterable[Piece]) -> list[Piece]:
        """Where pieces overlap, the better keeps the text. The other keeps its rest, if that is long enough."""

        def rank(piece: Piece) -> tuple[bool, int, bool, bool, int]:
            is_learned = piece.passage.collection is None
            length = piece.end - piece.start
            is_in_another_form = piece.sent is not None
            return is_learned, -length, is_in_another_form, piece.foreign, len(piece.passage.text)

        free = np.ones(len(text), dtype=bool)
        chosen = []
        for piece in sorted(found, key=rank):
            for start, end in _true_runs(free[piece.start : piece.end], GRAM):
                part = piece.within(piece.start + start, piece.start + end)
                is_whole = (part.unnumbered or part.text).split() == piece.passage.text.split()
                if is_whole or _SHORTEST_PART.is_met(part.text, self.count):
                    free[part.start : part.end] = False
                    chosen.append(part)
        return sorted(chosen, key=lambda piece: piece.start)


def _with_numbers(piece: Piece, text: str) -> Piece:
    """For one that may have been found in the text without its line numbers."""
    sent = text[piece.start : piece.end]
    return piece if sent == piece.text else replace(piece, sent=sent, unnumbered=piece.text)


def _common_runs(
    text: str, folded: Folded, passage: Passage, origins: Iterable[int], only_whole: bool
) -> Iterator[Piece]:
    """Where the folded text agrees with a folded passage that is laid over it from each of the origins on."""
    known = fold(passage.text)
    for origin in origins:
        low, high = max(0, origin), min(len(folded), origin + len(known))
        agrees = folded.codes[low:high] == known.codes[low - origin : high - origin]
        for start, end in _true_runs(agrees, GRAM):
            if only_whole and end - start < len(known):
                continue
            here = slice(low + start, low + end)
            there = slice(here.start - origin, here.stop - origin)
            runs = np.array([folded.starts[here], folded.ends[here], known.starts[there], known.ends[there]])
            yield _piece(text, passage, runs, cut_before=there.start > 0, cut_after=there.stop < len(known))


def _piece(text: str, passage: Passage, runs: np.ndarray, *, cut_before: bool, cut_after: bool) -> Piece:
    """runs: [4, characters], each one's start and end in the text and then in the passage.

    Where the passage is cut, a few characters of a neighbour may agree by chance. They lie beyond a line's end, or
    beyond a gap that differs, and are left free for their own match.
    """
    text_starts, text_ends, passage_starts, passage_ends = runs

    def breaks_after(at: int) -> bool:
        in_text = text[text_ends[at] : text_starts[at + 1]]
        in_passage = passage.text[passage_ends[at] : passage_starts[at + 1]]
        return in_text != in_passage or "\n" in in_text

    first, last = 0, len(text_starts) - 1
    if cut_before:
        for at in reversed(range(_REACH - 1)):
            if breaks_after(at):
                first = at + 1
                break
    if cut_after:
        for at in range(max(first, last + 1 - _REACH), last):
            if breaks_after(at):
                last = at
                break
    start, end = int(text_starts[first]), int(text_ends[last])
    offset, stop = int(passage_starts[first]), int(passage_ends[last])
    # White space at the ends belongs to it where it agrees: a leading space is part of the first word's token.
    before = _shared_space(_behind(text, start), _behind(passage.text, offset))
    after = _shared_space(text[end : end + _REACH], passage.text[stop : stop + _REACH])
    sent = text[start - before : end + after]
    same = sent == passage.text[offset - before : stop + after]
    return Piece(start - before, end + after, passage, offset - before, sent=None if same else sent)


def _behind(text: str, at: int) -> str:
    """The characters before `at`, the nearest first."""
    return text[max(0, at - _REACH) : at][::-1]


def _shared_space(one: str, other: str) -> int:
    """How many spaces and tabs both start with."""
    count = 0
    for character, other_character in zip(one, other, strict=False):
        if character != other_character or character not in " \t":
            break
        count += 1
    return count


def _true_runs(flags: np.ndarray, shortest: int) -> list[list[int]]:
    """The [start, end) of each run of at least `shortest` true flags."""
    if np.count_nonzero(flags) < shortest:
        return []
    runs = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    found: list[list[int]] = runs[runs[:, 1] - runs[:, 0] >= shortest].tolist()
    return found


def preamble_hash(earlier: Sequence[str], text: str) -> str:
    """A hash of all that a prompt holds up to some place: the earlier messages' texts, and this one's so far."""
    return xxhash.xxh3_128_hexdigest("\0".join([*earlier, text]).encode())
