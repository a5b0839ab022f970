"""The words and figures by which sentences are compared."""

import unicodedata
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import regex

from storage.search.terms import stem, words_of

_FUNCTION_WORDS = (
    "a about after all also an and any are as at be because been before being between both but by can could did do "
    "does during each for from had has have he her here him his how i if in into is it its many may me might more most "
    "much my no not of on one or other our please s she should so some such t than that the their them then there "
    "these they this those to us was we were what when where which while who whom whose why will with would yes you "
    "your"
)
_ABOUT_THE_CONTEXT = (
    "according answer article based context correct doc document following given information mention passage provided "
    "question said say specifically state tell text"
)
_EMPTY = frozenset(map(stem, words_of(f"{_FUNCTION_WORDS} {_ABOUT_THE_CONTEXT}")))
_SPELLED = (
    "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen twenty"
)
_TENS = "thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = {word: str(number) for number, word in enumerate(_SPELLED.split(), 1)}
_NUMBER_WORDS |= {word: str(10 * number) for number, word in enumerate(_TENS.split(), 3)}

_FIGURE = regex.compile(r"\d{1,3}(?:[ '\u2019]\d{3})++(?!\d)(?:[.,]\d++)?|\d++(?:[.,]\d++)*+")
_GROUPED = regex.compile(r"([1-9]\d{0,2}(?:([,. '\u2019])\d{3}(?:\2\d{3})*+|(?:,\d\d)++,\d{3}))(?:[.,](\d++))?")
_DECIMAL = regex.compile(r"(\d++)(?:[.,](\d++))?")
_DIGITS = regex.compile(r"\d++")
_POINTERS = regex.compile(
    r"^[\s#*_>(-]*+\d{1,2}[.)][*_]*+\s(?=.*\w)|\[[\d, ]{1,16}\]|\b(?:document|passage|source|paragraph) \d{1,2}\b",
    regex.IGNORECASE,
)


@dataclass(frozen=True)
class Wording:
    terms: frozenset[str]
    """The stems of the words that say something, and the figures."""
    pairs: frozenset[str]
    """Of neighbouring words."""
    figures: frozenset[str]
    """Those in digits, each in one spelling."""

    @classmethod
    def of(cls, text: str) -> Self:
        plain = _DIGITS.sub(_in_ascii, unicodedata.normalize("NFKC", text))
        figures = frozenset(map(_amount, _FIGURE.findall(plain)))
        words = [_NUMBER_WORDS.get(word) or stem(word) for word in words_of(_DIGITS.sub(r" \g<0> ", plain))]
        spelled = words_of(_DIGITS.sub(" ", plain))
        terms = {_NUMBER_WORDS.get(word) or stem(word) for word in spelled} - _EMPTY
        return cls(frozenset(terms | figures), frozenset(map(" ".join, pairwise(words))), figures)


def without_pointers(sentence: str) -> str:
    """An item's number, or a reference such as [2], is no figure that an answer claims."""
    return _POINTERS.sub(" ", sentence)


def parts_of_figures(text: str) -> set[str]:
    """Of those that may be a date or several numbers, such as 4.3.2026 or 12 500."""
    several = (
        one for one in _FIGURE.findall(text) if " " in one or not (_GROUPED.fullmatch(one) or _DECIMAL.fullmatch(one))
    )
    return {_amount(part) for one in several for part in _DIGITS.findall(one)}


def _in_ascii(digits: regex.Match[str]) -> str:
    return digits[0] if digits[0].isascii() else "".join(str(unicodedata.digit(one, 0)) for one in digits[0])


def _amount(figure: str) -> str:
    if grouped := _GROUPED.fullmatch(figure):
        whole, fraction = "".join(_DIGITS.findall(grouped[1])), grouped[3]
    elif decimal := _DECIMAL.fullmatch(figure):
        whole, fraction = decimal.groups()
    else:
        return figure
    return ".".join(filter(None, [whole.lstrip("0") or "0", (fraction or "").rstrip("0")]))
