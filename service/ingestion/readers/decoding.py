"""Turns bytes into text. chardet tells their encoding, and endec reads a declared charset as browsers do."""

import re
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import BinaryIO, TextIO

import endec

from service.ingestion.readers.records import UnreadableError

_SAMPLE_BYTES = 100_000
_DOUBTFUL = 0.05
# A doubtful guess of these is mostly right: one is the commonest code page, and other text seldom decodes in the rest.
_LIKELY = ("cp1252", "cp932", "cp949", "gb18030", "big5hkscs", "euc_jis_2004")
_TERMINAL_CODE = r"(?:\x1b\(B)?\x1b\[[0-9;:?]*[A-Za-z]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)"
_UTF_16 = re.compile("(?i)utf-?16|unicode|ucs")  # labels that browsers pass over, as true UTF-16 shows in the bytes
_NAME_IT = "name its encoding with --encoding"


def open_text(file: Path, named: str | None, warnings: list[str]) -> TextIO:
    """Every line ends in \\n. A byte that does not decode comes as a lone surrogate, so it spoils only its own row."""
    with file.open("rb") as raw:
        sample = _sample(raw)
    found, confidence = _detect(sample)
    encoding = _stated(found, named) or _checked_guess(sample, found, confidence, warnings)
    return file.open(encoding=encoding, errors="surrogateescape")


def decode(content: bytes, declared: str | None, named: str | None, warnings: list[str]) -> str:
    """For content that may declare its charset, as mail and markup do. Every line ends in \\n."""
    sample = _sample(BytesIO(content))
    found, confidence = _detect(sample)
    encoding = _stated(found, named)
    text = None
    if declared and not encoding and not _UTF_16.match(declared):
        with suppress(LookupError, UnicodeError):  # an unknown or a false label declares nothing
            text = endec.decode(content, declared)
    if text is None:
        text = content.decode(encoding or _checked_guess(sample, found, confidence, warnings))
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decode_markup(content: bytes, named: str | None, warnings: list[str], *, is_html: bool) -> str:
    """By its XML declaration, or in HTML also by a <meta> tag."""
    from bs4.dammit import EncodingDetector

    declared = EncodingDetector.find_declared_encoding(content[:4096], is_html, search_entire_document=True)
    return decode(content, declared, named, warnings)


def without_terminal_codes(text: str) -> str:
    """Those for colours, links and the cursor."""
    return re.sub(_TERMINAL_CODE, "", text)


def _sample(raw: BinaryIO) -> bytes:
    """From where the content stops being ASCII, since a table may be too large to hold."""
    sample = raw.read(_SAMPLE_BYTES)
    while sample.isascii() and b"\0" not in sample:
        later = raw.read(_SAMPLE_BYTES)
        if not later:
            break
        sample = sample[-1000:] + later
    return re.sub(_TERMINAL_CODE.encode(), b"", sample + raw.read(_SAMPLE_BYTES))


def _detect(sample: bytes) -> tuple[str | None, float]:
    import chardet

    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(
        sample, encoding_era=era, prefer_superset=True, compat_names=False, empty_input_encoding="ascii"
    )
    return found["encoding"], found["confidence"]


def _stated(found: str | None, named: str | None) -> str | None:
    """Unicode outranks a `named` encoding, so that one folder may hold files of both kinds."""
    return found if found and found.startswith("utf") else named


def _checked_guess(sample: bytes, found: str | None, confidence: float, warnings: list[str]) -> str:
    """A guess that may garble the text is refused or reported, and never replaced by another."""
    if not found:
        raise UnreadableError(f"is binary data, not text; if it is text, {_NAME_IT}")
    if sample.isascii():
        return found
    from ftfy.badness import is_bad

    if sample.decode(found, "replace") == sample.decode("cp1252", "replace"):
        found = "cp1252"  # code pages share many letters, and chardet cannot tell them apart by those
    if confidence < _DOUBTFUL and found not in _LIKELY:
        raise UnreadableError(f"is not valid UTF-8, and its encoding is in doubt; {_NAME_IT}, such as cp1252 or utf-8")
    if is_bad(sample.decode(found, "ignore")):
        raise UnreadableError(f"is garbled as {found}, like UTF-8 with stray bytes; mend it, or {_NAME_IT}")
    if confidence < _DOUBTFUL:
        warnings.append(f"its encoding is in doubt, and it was read as {found}; name another with --encoding")
    return found
