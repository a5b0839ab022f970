"""The terms that retrieval compares. They are stored, so a change to them needs a migration."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

import regex
import Stemmer
import xxhash

from storage.search.dates import dates_in
from storage.search.languages import ENGLISH, LATIN, by_common_words, by_script

_ACCENTS = regex.compile(
    "(?!(?<=\u0438)\u0306)[\u0300-\u036f\u0591-\u05bd\u064b-\u065f]"
)  # Russian's short i is a letter
_UNDECOMPOSED = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "æ": "ae", "œ": "oe"})
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_RUNS = regex.compile(rf"([{UNSPACED}]+)|([[\p{{L}}\p{{N}}\p{{M}}]--[{UNSPACED}]]+)", regex.VERSION1)
_BROKEN = regex.compile(r"\b(\p{L}++)-\r?\n *+(\p{L}++)")  # at a line's end. It counts both whole and in parts.
_AMOUNT = regex.compile(
    r"(?a)(?<![\d.,])(\d{1,3}(?:([,. '\u2019])\d{3}(?:\2\d{3})*+|(?:,\d\d)++,\d{3}))(?:[.,](\d\d?))?(?![.,]?\d)"
)
_COMPOUND = regex.compile(r"(?<![a-z0-9])[a-z0-9]++(?:[-_./:,\u2010\u2013][a-z0-9]++)++")
_DOTTED = regex.compile(r"(?<!\d)\d++(?:[.,]\d++)++")
_MARK = regex.compile(r"(?<=\d)([^a-z0-9])(?=\d)|[^a-z0-9]")
_HAS_DIGIT = regex.compile(r"[\d_]")
_NAME = regex.compile(r"(?<=[^\s.?!:]\s{1,8}+[\p{Ps}\p{Pi}\"']?)\p{Lu}\w++|\b\p{L}\p{Ll}*+\p{Lu}\w*+|\b\d{3,4}\b")
_CODE = regex.compile(r"\d{5,}|[a-z]+\d\w*")
# A longer word before a hyphen is half of a compound, as in "short- and long-term".
_SIGNED = regex.compile(
    r"(?<![a-z0-9])(?:[a-z]++\+\+|(?:[a-z0-9]++\+|[a-z]#|[a-z]{1,3}-|[a-z]{1,3}\d{1,3}-)(?![-+#\p{Latin}0-9]))"
)
_SIGNED_LETTER = regex.compile(r"(?<![\p{Latin}0-9])[a-z](?:\+\+|#(?![#\p{Latin}0-9]))")  # C# is no kind of C
_SIGNS = str.maketrans("\u2212\u2010\u2013\u266f", "---#")
_STEMMED_BY_SCRIPT = ("russian", "greek", "arabic", "hindi")
_LONGEST = 64


def _bare(text: str) -> str:
    bare = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold()).translate(_UNDECOMPOSED)
    return unicodedata.normalize("NFC", bare.replace("\u00ad", ""))


def _words(bare: str) -> list[str]:
    words: list[str] = []
    for unspaced, word in _RUNS.findall(bare + "".join(f" {first}{second}" for first, second in _BROKEN.findall(bare))):
        words += [word[:_LONGEST]] if word else [*unspaced, *map(str.__add__, unspaced, unspaced[1:])]
    return words


def words_of(text: str) -> list[str]:
    """Without case or accents. A script that does not space its words gives its characters and pairs."""
    return _words(_bare(text))


@lru_cache(1 << 15)
def stem(word: str, language: str = ENGLISH) -> str:
    """`language` is for a Latin word. Its name goes into the stem, so that no two languages' stems meet by chance."""
    if len(word) <= 2 or (script := by_script(word)) not in (None, *_STEMMED_BY_SCRIPT):
        return word
    if script:
        return str(Stemmer.Stemmer(script, 0).stemWord(word))
    if not word.isascii() or (language != ENGLISH and not word.isalpha()):
        return word
    if language == ENGLISH:  # unlike Snowball's later English stemmer, Porter's never changes
        return str(Stemmer.Stemmer("porter", 0).stemWord(word))
    return f"{language} {Stemmer.Stemmer(language, 0).stemWord(word)}"


def _identifiers(bare: str) -> Iterator[str]:
    """Versions, clause numbers, ids and amounts, each whole, and the same however their marks are written."""
    for whole, _, cents in _AMOUNT.findall(bare):
        yield regex.sub(r"\D", "", whole) + f".{cents}" * bool(cents.strip("0"))
    for compound in filter(_HAS_DIGIT.search, _COMPOUND.findall(bare)):
        whole, *parts = (
            _MARK.sub(lambda mark: "." if mark[1] else "", one) for one in (compound, *_DOTTED.findall(compound))
        )
        yield from (one[:_LONGEST] for one in dict.fromkeys([whole, *parts]))


def _signed(bare: str) -> list[str]:
    """Words such as AB-, C# and C++."""
    return [word[-_LONGEST:] for word in _SIGNED.findall(bare.translate(_SIGNS))]


def _plain_words(bare: str) -> list[str]:
    return _words(_SIGNED_LETTER.sub(" ", bare))


def terms_of(text: str) -> list[str]:
    """A passage's."""
    bare = _bare(text)
    words = _plain_words(bare)
    language = by_common_words(words)
    dates = (term for date in dates_in(bare) for term in date.terms)
    return [*(stem(word, language) for word in words), *_identifiers(bare), *_signed(bare), *dates]


def query_terms(text: str) -> dict[str, set[str]]:
    """By each word's English stem, the terms that it stands for in passages of any language."""
    terms = defaultdict[str, set[str]](set)
    bare = _bare(text)
    for word in _plain_words(bare):
        terms[stem(word)].update(stem(word, language) for language in LATIN)
    return terms | {one: {one} for one in (*_identifiers(bare), *exact_terms(text))}


def exact_terms(text: str) -> set[str]:
    """Those of `query_terms` that are dates or signed words."""
    bare = _bare(text)
    return {*_signed(bare), *(date.term for date in dates_in(bare))}


def identifiers_in(text: str) -> set[str]:
    """Those of `query_terms` that are ids, versions, amounts or exact. A short number may be anything."""
    bare = _bare(text)
    return {*map(stem, filter(_CODE.fullmatch, _words(bare))), *_identifiers(bare), *exact_terms(text)}


def names_in(text: str) -> set[str]:
    """Those that may name something: numbers, and words with a capital where no sentence begins."""
    return set(map(stem, words_of(" ".join(_NAME.findall(text)))))


def term_key(shelf: int, term: str) -> int:
    return int.from_bytes(xxhash.xxh3_64_digest(term.encode(), shelf % (1 << 64)), signed=True)
