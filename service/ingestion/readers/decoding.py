"""Opens a file as text, in the encoding that it was saved in."""

import codecs
import re
from pathlib import Path
from typing import TextIO

from service.ingestion.readers.records import UnreadableError

_BLOCK = 1 << 16
_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),  # ahead of UTF-16, whose mark it begins with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_OTHER_FORMATS = {b"%PDF-": "a PDF file", b"{\\rtf": "an RTF file", b"PK\x03\x04": "a ZIP or Office file"}
_CONTROL = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1f]")
_UNDECODED = re.compile("[\udc80-\udcff]")
_BEYOND_ASCII = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Other code pages, read as Windows-1252, give undefined bytes, runs of accented letters, or signs inside words.
_NOT_WESTERN = re.compile("\ufffd|[À-ÖØ-öø-ÿ]{4}|[a-z][ƒ†‡ˆ‰˜¡¢£¤¥¦¨¬¯±³¸¹¼¾¿ŠŽŸÀ-ÖØ-Þ][a-z]")  # noqa: RUF001


def open_text(file: Path, encoding: str | None) -> TextIO:
    """Every line ends in \\n. A byte that does not decode comes as a lone surrogate, so it spoils only its own row.

    A byte-order mark or sound UTF-8 outranks `encoding`, so that one folder may hold files of both kinds.
    """
    with file.open("rb") as raw:
        head = raw.read(_BLOCK)
    for signature, kind in _OTHER_FORMATS.items():
        if head.startswith(signature):
            raise UnreadableError(f"is {kind}, not text; correct its extension or save it as text")
    found = next((name for mark, name in _MARKS if head.startswith(mark)), None)
    found = found or _unmarked_utf16(head) or _unmarked(file, head, encoding)
    _refuse_binary(head.decode(found, "replace"))
    return file.open(encoding=found, errors="surrogateescape")


def _refuse_binary(head: str) -> None:
    if len(_CONTROL.findall(head)) > len(head) / 25:
        raise UnreadableError("is binary data, not text; if it is text, name its encoding with --encoding")


def _unmarked_utf16(head: bytes) -> str | None:
    """Spaces, line ends and Latin letters all put their zero byte on the same side."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if len(head) % 2 or max(even, odd) <= max(len(head) / 50, 4 * min(even, odd)):
        return None
    name = "utf-16-be" if even > odd else "utf-16-le"
    text = head.decode(name, "replace")
    # Stray NULs in 8-bit text fit the pattern too, but read as UTF-16 it loses its spaces and line ends.
    kept, in_bytes = text.count(" ") + text.count("\n"), head.count(b" ") + head.count(b"\n")
    return name if max(text) <= "\xff" or (kept > in_bytes / 2 and max(even, odd) > 1) else None


def _unmarked(file: Path, head: bytes, encoding: str | None) -> str:
    undecoded = decoded = 0
    sample, western_utf8 = b"", False
    with file.open(encoding="utf-8", errors="surrogateescape") as stream:
        while block := stream.read(_BLOCK):
            if block.isascii():
                continue
            bad, good = _UNDECODED.findall(block), "".join(_BEYOND_ASCII.findall(block))
            undecoded, decoded = undecoded + len(bad), decoded + len(good)
            western_utf8 = western_utf8 or bool(good.encode("cp1252", "ignore"))
            if bad and not sample:
                sample = block.encode(errors="surrogateescape")
    if not undecoded:
        return "utf-8" if decoded else encoding or "utf-8"
    if encoding:
        return encoding
    _refuse_binary(head.decode("latin-1"))
    # UTF-8 with some stray bytes: in a code page, its sound characters would be garbled without a sign.
    if decoded >= undecoded or (western_utf8 and not _NOT_WESTERN.search(sample.decode("cp1252", "replace"))):
        return "utf-8"
    return _code_page(sample)


def _code_page(sample: bytes) -> str:
    """Detectors often mistake short texts, so the detector may object to Windows-1252 but never chooses."""
    from charset_normalizer import from_bytes

    text = sample.decode("cp1252", "replace")
    best, western = from_bytes(sample).best(), from_bytes(sample, cp_isolation=["cp1252"]).best()
    outdone = best and western and str(best) != text and best.coherence > western.coherence + 0.1
    if outdone or _NOT_WESTERN.search(text):
        guess = f" (it may be {best.encoding})" if best else ""
        raise UnreadableError(f"is not UTF-8, and its encoding cannot be told{guess}; name it with --encoding")
    return "cp1252"
