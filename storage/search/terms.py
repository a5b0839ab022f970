"""The terms that retrieval compares. They are stored, so a change to them needs a migration."""

import unicodedata

import regex

_ACCENTS = regex.compile("[\u0300-\u036f\u0591-\u05bd\u064b-\u065f]")
_UNDECOMPOSED = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "æ": "ae", "œ": "oe"})
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_RUNS = regex.compile(rf"([{_UNSPACED}]+)|([[\p{{L}}\p{{N}}\p{{M}}]--[{_UNSPACED}]]+)", regex.VERSION1)
_LONGEST = 64


def terms_of(text: str) -> list[str]:
    """Words without case or accents. A script that does not space its words gives its characters and their pairs."""
    bare = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold()).translate(_UNDECOMPOSED)
    terms: list[str] = []
    for unspaced, word in _RUNS.findall(unicodedata.normalize("NFC", bare)):
        terms += [word[:_LONGEST]] if word else [*unspaced, *map(str.__add__, unspaced, unspaced[1:])]
    return terms
