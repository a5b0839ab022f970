"""Finds a passage's own tokens among a prompt's."""

import bisect
import codecs
from collections.abc import Iterable, Sequence
from itertools import chain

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
    found = (
        range(bisect.bisect_right(prompt.ranges, start, key=lambda own: own[1]), _first_from(prompt, end))
        for start, end in runs
    )
    return tuple(dict.fromkeys(chain.from_iterable(found)))


def align(piece: Piece, own: Encoding, prompt: Encoding) -> Span | None:
    """`own` is the piece's passage, tokenised alone. The two agree except near the edges, so it works outwards."""
    positions = tokens_in(prompt, piece.start, piece.end)
    if not positions:
        return None
    if piece.sent:
        return _align_folded(piece, own, prompt, positions)
    best, best_shift = positions[:0], positions.start
    for quarter in (2, 1, 3):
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
    return Span(tuple(own.ids), positions, best, range(best.start - best_shift, best.stop - best_shift))


def _align_folded(piece: Piece, own: Encoding, prompt: Encoding, positions: range) -> Span:
    """Pairs the tokens that are equal and start at the same character of the folded text."""
    passage, sent, pairs = fold(piece.passage.text), fold(piece.unnumbered or piece.text), []
    if (offset := passage.find(sent)) >= 0:
        theirs = np.searchsorted(passage.starts, [start for start, _ in own.ranges]).tolist()
        ours = offset + np.searchsorted(sent.starts, [prompt.ranges[at][0] - piece.start for at in positions])
        index = 0
        for at, character in zip(positions, ours.tolist(), strict=True):
            alike = range(bisect.bisect_left(theirs, character, index), bisect.bisect_right(theirs, character))
            if (found := next((one for one in alike if own.ids[one] == prompt.ids[at]), None)) is not None:
                pairs.append((at, found))
                index = found + 1
    return Span(tuple(own.ids), positions, tuple(at for at, _ in pairs), tuple(index for _, index in pairs))


def _first_from(encoding: Encoding, character: int) -> int:
    return bisect.bisect_left(encoding.ranges, character, key=lambda found: found[0])


def spell_out(tokenizer: Tokenizer, ids: Sequence[int]) -> tuple[str, Encoding]:
    """The text of a prompt that came as token ids, and each token's characters in it."""
    decoder, parts, length = codecs.getincrementaldecoder("utf-8")("replace"), [], 0
    ranges: list[Run] = []
    for token in ids:
        parts.append(decoder.decode(tokenizer.spelling(token)))
        unfinished = bool(decoder.getstate()[0])
        ranges.append((length, length + len(parts[-1]) + unfinished))
        length += len(parts[-1])
    return "".join(parts) + decoder.decode(b"", final=True), Encoding(list(ids), ranges)
