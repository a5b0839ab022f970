"""The words and figures by which sentences are compared."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Self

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
_BELOW_TWENTY = (
    "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_FROM_TWENTY = "twenty thirty forty fifty sixty seventy eighty ninety"
_UNITS = {word: number for number, word in enumerate(_BELOW_TWENTY.split(), 1)}
_TENS = {word: 10 * number for number, word in enumerate(_FROM_TWENTY.split(), 2)}
_NUMBER_WORD = re.compile(
    rf"\b(?=[efnst])(?:({'|'.join(_TENS)})(?:[- ]({'|'.join(_UNITS)}))?|({'|'.join(_UNITS)}))\b"
    r"(?! (?:hundred|thousand))"
)

_FIGURE = re.compile(r"\d{1,3}(?:[ '\u2019]\d{3}){1,8}+(?!\d)(?:[.,]\d++)?|\d++(?:[.,]\d++)*+")
_GROUPED = re.compile(r"([1-9]\d{0,2}(?:([,. '\u2019])\d{3}(?:\2\d{3})*+|(?:,\d\d(?=,))++,\d{3}))(?:[.,](\d++))?")
_DECIMAL = re.compile(r"(\d++)(?:[.,](\d++))?")
_DIGITS = re.compile(r"\d++")
_SIGNS_OF_MONEY = "$\u00a2-\u00a5\u20a0-\u20c0"
_CURRENCIES = "usd|eur|gbp|chf|jpy|cny|inr|cad|aud"
_MEASURES = (
    r"(?:dollar|euro|pound|franc|rupee|cent|thousand|[mb]illion|degree|second|minute|hour|day|year|mile|ton|tonne|volt"
    r"|(?:kilo|centi|milli)?(?:gram|met(?:er|re)|lit(?:er|re)|watt))s?|per ?cent|inch(?:es)?|feet"
    r"|[km]?g|[kcm]?m|m?l|[km]?wh?|[kmgt]b|[kmg]?hz|ms|mph|lbs?|oz|ft"
)
_BEFORE_AN_AMOUNT = re.compile(rf"(?:[{_SIGNS_OF_MONEY}]|\b(?:{_CURRENCIES})) ?\Z")
_AFTER_AN_AMOUNT = re.compile(rf" ?(?:[{_SIGNS_OF_MONEY}%\u00b0](?!\d)|(?:{_CURRENCIES}|{_MEASURES})\b)")
_ANY_SPELLING = "~"  # opens the term of an amount, in which zeros at the end do not count
_MOST_ZEROS = 5
_POINTERS = re.compile(
    r"^[\s#*_>(-]*+\d{1,2}[.)][*_]*+\s(?=.*\w)|\[[\d, ]{1,16}\]|\b(?:document|passage|source|paragraph) \d{1,2}\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Wording:
    terms: frozenset[str]
    """The stems of the words that say something, and the figures."""
    stems: tuple[str, ...]
    """Of all words, in order."""
    figures: frozenset[str]
    """Each in one spelling."""
    parts: frozenset[str]
    """The other figures that it may be the source of: the numbers in 4.3.2026 or 12 500, and 3.1 for $3.10."""

    @classmethod
    def of(cls, text: str) -> Self:
        if not text.isascii():
            text = _DIGITS.sub(_in_ascii, unicodedata.normalize("NFKC", text))
        plain = _NUMBER_WORD.sub(_in_digits, text.lower())
        figures, parts = set[str](), set[str]()
        for found in _FIGURE.finditer(plain):
            figure, other_spellings = _spellings(found)
            figures.add(figure)
            parts.update(other_spellings, _parts(found[0]))
        words = words_of(_DIGITS.sub(r" \g<0> ", plain) if figures else plain)
        stems = tuple(map(stem, words))
        terms = {one for one in stems if not one.isdigit()} - _EMPTY
        if "one" in words:  # it may be the source of a figure, but is seldom meant as one
            parts.add("1")
        return cls(frozenset(terms | figures), stems, frozenset(figures), frozenset(parts))


def without_pointers(sentence: str) -> str:
    """An item's number, or a reference such as [2], is no figure that an answer claims."""
    return _POINTERS.sub(" ", sentence)


def _spellings(found: re.Match[str]) -> tuple[str, list[str]]:
    """A figure's term, and the other terms for which it stands.

    3.10 is 3.1 only if one of the two is plainly an amount. A bare one may be a version or a clause, and there a
    missing source does less harm than one that seems to confirm the wrong figure.
    """
    value = _amount(found[0])
    decimal = _DECIMAL.fullmatch(value)
    if not (decimal and decimal[2]):
        return value, []
    zeros = len(found[0]) - len(found[0].rstrip("0"))
    if _is_amount(found):
        return _ANY_SPELLING + value, [value + "0" * count for count in {zeros, *range(_MOST_ZEROS + 1)}]
    return value + "0" * zeros, [_ANY_SPELLING + value]


def _is_amount(found: re.Match[str]) -> bool:
    """It has a currency, a unit or grouped thousands."""
    text, start, end = found.string, found.start(), found.end()
    if _GROUPED.fullmatch(found[0]) or _AFTER_AN_AMOUNT.match(text, end):
        return True
    return bool(_BEFORE_AN_AMOUNT.search(text, max(0, start - len("usd ")), start))


def _parts(figure: str) -> list[str]:
    if " " not in figure and (_GROUPED.fullmatch(figure) or _DECIMAL.fullmatch(figure)):
        return []
    return list(map(_amount, _DIGITS.findall(figure)))


def _in_digits(found: re.Match[str]) -> str:
    tens, units, alone = found.groups()
    if alone == "one":
        return alone
    return str(_TENS.get(tens, 0) + _UNITS.get(units or alone, 0))


def _in_ascii(digits: re.Match[str]) -> str:
    return digits[0] if digits[0].isascii() else "".join(str(unicodedata.digit(one, 0)) for one in digits[0])


def _amount(figure: str) -> str:
    if grouped := _GROUPED.fullmatch(figure):
        whole, fraction = "".join(_DIGITS.findall(grouped[1])), grouped[3]
    elif decimal := _DECIMAL.fullmatch(figure):
        whole, fraction = decimal.groups()
    else:
        return figure
    return ".".join(filter(None, [whole.lstrip("0") or "0", (fraction or "").rstrip("0")]))
