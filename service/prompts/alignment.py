"""Finds a passage's own tokens among a prompt's."""

import bisect
import codecs
from collections.abc import Iterable, Sequence

import numpy as np

from blender.prompt import Span
from blender.tokenizer.tokenizer import Encoding, Tokenizer
from service.prompts.messages import Piece, Run
from storage.search.folding import fold


def tokens_in(prompt: Encoding, start: int, end: int) -> range:
    """The tokens that lie wholly in these characters. The last token is left out, as it is always computed."""
    first = bisect.bisect_left(prompt.ranges, (start, start + 1))
    last = bisect.bisect_right(prompt.ranges, end, key=lambda found: found[1])
    return range(first, min(last, len(prompt.ids) - 1))


def tokens_touching(prompt: Encoding, runs: Iterable[Run]) -> tuple[int, ...]:
    """The tokens that have any character of these runs, which are in order."""
    positions: list[int] = []
    for start, end in runs:
        first = bisect.bisect_right(prompt.ranges, start, key=lambda found: found[1])
        positions += range(first, _first_from(prompt, end))
    return tuple(dict.fromkeys(positions))


def align(piece: Piece, own: Encoding, prompt: Encoding) -> Span | None:
    """`own` is the piece's passage, tokenised alone. The two agree except near the edges, so it works outwards."""
    positions = tokens_in(prompt, piece.start, piece.end)
    if not positions:
        return None
    if piece.sent:
        return _align_folded(piece, own, prompt, positions)
    best, best_shift = positions[:0], positions.start
    for quarter in (2, 1, 3):  # from the middle, and from beside it if under half of the tokens then agree
        character = prompt.ranges[positions[len(positions) * quarter // 4]][0]
        low = high = max(positions.start, _first_from(prompt, character))
        shift = low - _first_from(own, character - piece.origin)
        while high < min(positions.stop, shift + len(own.ids)) and prompt.ids[high] == own.ids[high - shift]:
            high += 1
        while low > max(positions.start, shift) and prompt.ids[low - 1] == own.ids[low - 1 - shift]:
            low -= 1
        if high - low > len(best):
            best, best_shift = range(low, high), shift
        if 2 * len(best) > len(positions):
            break
    indices = range(best.start - best_shift, best.stop - best_shift)
    return Span(tuple(own.ids), positions, matched=best, indices=indices)


def _align_folded(piece: Piece, own: Encoding, prompt: Encoding, positions: range) -> Span:
    """Pairs the tokens that are equal and start at the same character of the folded text."""
    passage = fold(piece.passage.text)
    sent = fold(piece.unnumbered or piece.text)
    matched = []
    indices = []
    offset = passage.find(sent)
    if offset >= 0:
        # Where each token starts in the folded passage.
        own_starts = np.searchsorted(passage.starts, [start for start, _ in own.ranges]).tolist()
        sent_starts = offset + np.searchsorted(sent.starts, [prompt.ranges[at][0] - piece.start for at in positions])
        first_free = 0
        for at, character in zip(positions, sent_starts.tolist(), strict=True):
            low = bisect.bisect_left(own_starts, character, first_free)
            for index in range(low, bisect.bisect_right(own_starts, character)):
                if own.ids[index] == prompt.ids[at]:
                    matched.append(at)
                    indices.append(index)
                    first_free = index + 1
                    break
    return Span(tuple(own.ids), positions, matched=tuple(matched), indices=tuple(indices))


def _first_from(encoding: Encoding, character: int) -> int:
    """The first token that starts at this character or later."""
    return bisect.bisect_left(encoding.ranges, character, key=lambda found: found[0])


def spell_out(tokenizer: Tokenizer, ids: Sequence[int]) -> tuple[str, Encoding]:
    """The text of a prompt that came as token ids, and each token's characters in it."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    parts = []
    ranges: list[Run] = []
    start = 0
    for token in ids:
        part = decoder.decode(tokenizer.spelling(token))
        parts.append(part)
        end = start + len(part)
        unfinished_bytes, _ = decoder.getstate()
        ranges.append((start, end + 1 if unfinished_bytes else end))  # it has a share in the next character
        start = end
    return "".join(parts) + decoder.decode(b"", final=True), Encoding(list(ids), ranges)
