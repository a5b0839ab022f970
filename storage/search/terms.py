"""The terms that retrieval compares. They are stored, so a change to them needs a migration."""

import unicodedata

import regex
import Stemmer
import xxhash

_ACCENTS = regex.compile("[\u0300-\u036f\u0591-\u05bd\u064b-\u065f]")
_UNDECOMPOSED = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "æ": "ae", "œ": "oe"})
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_RUNS = regex.compile(rf"([{UNSPACED}]+)|([[\p{{L}}\p{{N}}\p{{M}}]--[{UNSPACED}]]+)", regex.VERSION1)
_BROKEN = regex.compile(r"\b(\p{L}++)-\r?\n *+(\p{L}++)")  # at a line's end. It counts both whole and in parts.
_LONGEST = 64


def terms_of(text: str) -> list[str]:
    """Words' stems without case or accents. A script that does not space its words gives its characters and pairs."""
    stem = Stemmer.Stemmer("porter", 0).stemWord  # unlike Snowball's later English stemmer, it never changes
    bare = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold()).translate(_UNDECOMPOSED)
    bare = bare.replace("\u00ad", "")
    bare += "".join(f" {first}{second}" for first, second in _BROKEN.findall(bare))
    terms: list[str] = []
    for unspaced, word in _RUNS.findall(unicodedata.normalize("NFC", bare)):
        if word:
            terms.append(stem(word[:_LONGEST]) if word.isascii() and len(word) > 2 else word[:_LONGEST])
        else:
            terms += [*unspaced, *map(str.__add__, unspaced, unspaced[1:])]
    return terms


def term_key(shelf: int, term: str) -> int:
    return int.from_bytes(xxhash.xxh3_64_digest(term.encode(), shelf % (1 << 64)), signed=True)
