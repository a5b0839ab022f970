"""Turns bytes into text. chardet tells their encoding, and endec reads a declared charset as browsers do."""

import codecs
import re
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import endec

from service.ingestion.readers.records import UnreadableError

_SAMPLE_BYTES = 100_000
_LINE_BYTES = 1000
_DECLARED_WITHIN = 1 << 16  # bytes
_DOUBTFUL = 0.05  # chardet's confidence
_SLIGHT_LEAD = 0.01  # of that, over Windows-1252
_SELDOM_WRONG = ("cp932", "cp949", "gb18030", "big5hkscs", "euc_jis_2004")  # other text seldom decodes in them
_ASCII = bytes(range(128))
_SIGNS = "£€¥¢§©°±¼½¾•\xa0\xd7\u2013\u2014".encode("cp1252")
_LONE_SIGN = re.compile(rb"(?<![A-Za-z\x80-\xff])[%s](?![A-Za-z\x80-\xff])" % _SIGNS)
_NOT_WESTERN = re.compile(r"\ufffd|[£¥¼¾±¶¹³¯][^\W\d]|[^\W\d][£¥¼¾±¶¹¯¿]")  # other code pages have letters there
_TERMINAL_CODE = r"(?:\x1b\(B)?\x1b\[[0-?]*+[ -/]*+[@-~]|\x1b\][^\x07\x1b\n]*+(?:\x07|\x1b\\)|\x1b[78=>M]"
_UTF_16 = re.compile("(?i)utf-?16|unicode|ucs")  # labels that browsers pass over, as true UTF-16 shows in the bytes
_NAME_IT = "name its encoding with --encoding"


def open_text(file: Path, named: str | None, warnings: list[str]) -> TextIO:
    """Every line ends in \\n. A byte that does not decode comes as a lone surrogate, so it spoils only its own row."""
    with file.open("rb") as raw:
        encoding = _encoding_of(raw, named, warnings)
    return file.open(encoding=encoding, errors="surrogateescape")


def decode(content: bytes, declared: str | None, named: str | None, warnings: list[str]) -> str:
    """For content that may declare its charset, as mail and markup do. Every line ends in \\n."""
    text = None
    may_be_utf16 = b"\0" in content
    if declared and not named and not may_be_utf16 and not _UTF_16.match(declared):
        with suppress(LookupError, ValueError):  # an unknown or a false label declares nothing
            text = _as_declared(content, declared, warnings)
    if text is None:
        text = content.decode(_encoding_of(BytesIO(content), named, warnings))
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decode_markup(content: bytes, named: str | None, warnings: list[str], *, is_html: bool) -> str:
    """By its XML declaration, or in HTML also by a <meta> tag."""
    from bs4.dammit import EncodingDetector

    head = content[:_DECLARED_WITHIN]
    declared = EncodingDetector.find_declared_encoding(head, is_html, search_entire_document=True)
    return decode(content, declared, named, warnings)


def without_terminal_codes(text: str) -> str:
    """Those for colours, links and the cursor."""
    return re.sub(_TERMINAL_CODE, "", text)


def _as_declared(content: bytes, label: str, warnings: list[str]) -> str:
    """UTF-8 outranks the label. One that only programs know, such as cp932 or utf-7, is taken as Python's."""
    if not content.isascii():
        with suppress(UnicodeError):
            return endec.decode(content, "utf-8", bom="evaluateall")
    with suppress(LookupError, UnicodeError):
        return endec.decode(content, label)
    codec = codecs.lookup(label).name
    if codec != "utf-8":
        return content.decode("cp1252" if codec == "iso8859-1" else codec)
    text = content.decode("utf-8-sig", "replace")
    stray = text.count("\ufffd")
    if 2 * stray >= len(text) - len(text.encode("ascii", "ignore")):
        raise UnicodeError("Most of it is not UTF-8.")
    warnings.append(f"{stray} of its characters are not the UTF-8 that it declares, and stand as \ufffd")
    return text


def _encoding_of(raw: BinaryIO, named: str | None, warnings: list[str]) -> str:
    """Unicode outranks a `named` encoding, so that one folder may hold files of both kinds."""
    sample = _sample(raw)
    found, confidence = _detect(sample)
    if found and found.startswith("utf"):
        return found
    if named:
        return named
    if not found:
        raise UnreadableError(f"is binary data, not text; if it is text, {_NAME_IT}")
    if sample.isascii():
        return found
    later = _lines_with_other_bytes(raw, sample)
    if later:
        sample += later
        found, confidence = _detect(sample)
    return _checked_guess(sample, found or "cp1252", confidence, warnings)


def _sample(raw: BinaryIO) -> bytes:
    """From where the content stops being ASCII, since a table may be too large to hold."""
    sample = raw.read(_SAMPLE_BYTES)
    while sample.isascii() and b"\0" not in sample:
        later = raw.read(_SAMPLE_BYTES)
        if not later:
            break
        sample = sample[-_LINE_BYTES:] + later
    sample += raw.read(_SAMPLE_BYTES)
    if b"\0" not in sample:
        sample += raw.readline(_LINE_BYTES)
    return re.sub(_TERMINAL_CODE.encode(), b"", sample)


def _lines_with_other_bytes(raw: BinaryIO, sample: bytes) -> bytes:
    """Of the rest of the content. Code pages that agree on the sample may differ on these."""
    seen = bytes({*_ASCII, *sample})
    lines = []
    for line in iter(lambda: raw.readline(_SAMPLE_BYTES), b""):
        unseen = line.translate(None, seen)
        if unseen:
            lines.append(re.sub(_TERMINAL_CODE.encode(), b"", line))
            seen += bytes(set(unseen))
    return b"".join(lines)


def _detect(sample: bytes, **options: Any) -> tuple[str | None, float]:
    import chardet

    found = chardet.detect(
        sample,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=len(sample) + 1,
        prefer_superset=True,
        compat_names=False,
        empty_input_encoding="ascii",
        **options,
    )
    return found["encoding"], found["confidence"]


def _checked_guess(sample: bytes, found: str, confidence: float, warnings: list[str]) -> str:
    """chardet's guess, or Windows-1252 where it has too little to go by. One that may garble the text is refused."""
    from ftfy.badness import is_bad

    words = _LONE_SIGN.sub(b"", sample)  # chardet takes the sign in "£40" for a Polish letter
    if words.isascii():
        return "cp1252"
    if words.decode(found, "replace") == words.decode("cp1252", "replace"):
        found = "cp1252"
    is_doubtful = confidence < _DOUBTFUL
    if is_doubtful and (found not in _SELDOM_WRONG or "\ufffd" in sample.decode(found, "replace")):
        if found != "cp1252" and not _may_be_western(sample, confidence):
            raise UnreadableError(f"is not valid UTF-8, and its encoding is in doubt; {_NAME_IT}, such as cp1252")
        found = "cp1252"
    if is_bad(sample.decode(found, "ignore")):
        raise UnreadableError(f"is garbled as {found}, like UTF-8 with stray bytes; mend it, or {_NAME_IT}")
    if is_doubtful:
        warnings.append(f"its encoding is in doubt, and it was read as {found}; name another with --encoding")
    return found


def _may_be_western(sample: bytes, confidence: float) -> bool:
    """Whether Windows-1252, the commonest code page, reads it about as well as a guess of that `confidence`."""
    _, western = _detect(sample, include_encodings=["cp1252"], no_match_encoding=None)
    return confidence - western < _SLIGHT_LEAD and not _NOT_WESTERN.search(sample.decode("cp1252", "replace"))
