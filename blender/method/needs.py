"""Finds, from a prompt's words alone, the passages that its question needs recomputed whole.

Stored KV knows nothing of the other passages. Where they share their wording, only that knowledge ties a figure to its
record, so attention over stored KV cannot tell them apart. The question's rare words can.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

import regex

from blender.prompt import Needs, Prompt
from storage.search.terms import UNSPACED, stem, words_of

_PART_TOKENS = 256  # a longer passage that resembles no other is taken in parts
_ALIKE = 0.3  # the share of a passage's phrases that others must have too
_RARE = 1 / 3  # a term that is in a larger share of the passages singles none out
_RIVAL = 0.5  # of the best passage's score, for a look-alike to be as likely meant
_FIRST, _FURTHER = 1.0, 2.5  # the score that an ordinary passage needs, in terms that no other has
_MOST_ORDINARY = 3
_ROWS = 8
_OPENING = 1 / 4  # of a passage

_WORDS = regex.compile(rf"[\p{{L}}--[{UNSPACED}]]+|\S|\n", regex.VERSION1)
_NUMBERS = regex.compile(r"\d+(?:[.,:]\d+)*")
_COMMON = frozenset(
    stem(word)
    for word in words_of(
        "a about all also an and answer any are as at be been between both but by can could did do does each for from "
        "had has have he her his how i if in into is it its many me more most much not of on one or other please "
        "question s she should so some tell than that the their them there these they this those to us was we were "
        "what when where which who whom whose why will with would you your"
    )
)

Decode = Callable[[Sequence[int]], str]
Text = Callable[[range], str]
Phrase = tuple[str, str, str]


@dataclass(frozen=True, eq=False)
class _Passage:
    positions: range
    terms: set[str]
    """Those of the question's that it has."""
    phrases: set[Phrase]
    is_alike: bool

    def resembles(self, other: "_Passage") -> bool:
        return len(self.phrases & other.phrases) > _ALIKE * min(len(self.phrases), len(other.phrases))


def find_needs(prompt: Prompt, decode: Decode) -> Needs:
    """A question that singles out none of the look-alike passages needs them all, unless it names others instead."""

    def text(positions: range) -> str:
        return decode(prompt.tokens[positions.start : positions.stop])

    if not prompt.spans:
        return Needs()
    asked = decode([prompt.tokens[at] for at in prompt.question() if at < len(prompt.tokens) - prompt.header])
    passages = list(_passages([span.positions for span in prompt.spans], _terms(asked), text))
    named, alike = _named(passages), [passage for passage in passages if passage.is_alike]
    if alike and not any(passage.is_alike for passage in named) and (not named or 2 * len(alike) > len(passages)):
        return Needs(tuple(passage.positions for passage in [*named, *alike]), alike=True)
    needed = dict.fromkeys([*named, *_continuations(named, passages, text)])
    return Needs(tuple(passage.positions for passage in needed), any(passage.is_alike for passage in needed))


def _terms(text: str) -> set[str]:
    """Pairs count too, since an identifier such as "Plan B" or "v2.1" is rare only as a whole."""
    words = list(map(stem, words_of(text)))
    pairs = (f"{first} {second}" for first, second in pairwise(words) if first not in _COMMON)
    return {*words, *pairs} - _COMMON


def _phrases(text: str) -> set[Phrase]:
    """Runs of three words or marks, with all numbers made the same."""
    words = _WORDS.findall(_NUMBERS.sub("0", text.casefold()))
    return set(zip(words, words[1:], words[2:], strict=False))


def _has_rows(text: str) -> bool:
    """Whether its own lines look alike, as in a table of figures or a log."""
    lines = [_phrases(line) for line in text.splitlines() if _NUMBERS.search(line)]
    counts = Counter(chain.from_iterable(lines))
    alike = sum(2 * sum(counts[phrase] >= _ROWS for phrase in own) > len(own) for own in lines)
    return alike >= max(_ROWS, _ALIKE * text.count("\n"))


def _passages(spans: Sequence[range], asked: set[str], text: Text) -> Iterator[_Passage]:
    """Of a passage that stands there twice, only the last copy counts."""
    copies = {text(span): span for span in spans}
    texts = sorted(copies, key=lambda whole: copies[whole].start)
    phrases = list(map(_phrases, texts))
    shared = {phrase for phrase, count in Counter(chain.from_iterable(phrases)).items() if count > 1}
    for whole, own in zip(texts, phrases, strict=True):
        span, is_alike = copies[whole], len(own & shared) > _ALIKE * len(own) or _has_rows(whole)
        count = 1 if is_alike else math.ceil(len(span) / _PART_TOKENS)
        for number in range(count):
            part = span[number * len(span) // count : (number + 1) * len(span) // count]
            yield _Passage(part, _terms(text(part) if count > 1 else whole) & asked, own, is_alike)


def _named(passages: Sequence[_Passage]) -> dict[_Passage, set[str]]:
    """Each with the terms that name it. It covers the question's rare terms greedily, so a comparison gets both."""
    counts = Counter(term for passage in passages for term in passage.terms)
    weights = {
        term: 1 - math.log(count) / math.log(len(passages))
        for term, count in counts.items()
        if count <= _RARE * len(passages)
    }
    named: dict[_Passage, set[str]] = {}
    while True:
        scores = {passage: math.fsum(weights.get(term, 0) for term in passage.terms) for passage in passages}
        ordinary = sum(not passage.is_alike for passage in named)
        least = math.inf if ordinary == _MOST_ORDINARY else _FURTHER if named else _FIRST
        scores = {one: score for one, score in scores.items() if score and (one.is_alike or score >= least)}
        if not scores:
            return named
        best = max(scores, key=scores.__getitem__)
        rivals = [one for one, score in scores.items() if one.is_alike and score >= _RIVAL * scores[best]]
        named |= {passage: passage.terms.intersection(weights) for passage in (best, *rivals)}
        covered = set(chain.from_iterable(named.values()))
        weights = {term: weight for term, weight in weights.items() if term not in covered}


def _continuations(named: Mapping[_Passage, set[str]], passages: Sequence[_Passage], text: Text) -> Iterator[_Passage]:
    """A record may have its name in one passage and its figures in the next.

    One that opens its passage ends where its form begins again. One that starts further in may run into the next.
    """
    others = [passage for passage in passages if passage.is_alike and passage not in named]
    for first, names in named.items():
        if first.is_alike and any(map(first.resembles, others)):
            opens = not names.isdisjoint(_terms(text(first.positions[: math.ceil(len(first.positions) * _OPENING)])))
            for number, passage in enumerate(passages[passages.index(first) + 1 :]):
                if not passage.is_alike or (passage.resembles(first) and (opens or number)):
                    break
                yield passage
