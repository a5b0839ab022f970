"""Opens a file as text, in the encoding that it was saved in."""

from pathlib import Path
from typing import TextIO

from service.ingestion.readers.records import UnreadableError

_SAMPLE_BYTES = 100_000
_DOUBTFUL, _SURE = 0.05, 0.25


def open_text(file: Path, named: str | None, warnings: list[str]) -> TextIO:
    """Every line ends in \\n. A byte that does not decode comes as a lone surrogate, so it spoils only its own row."""
    with file.open("rb") as raw:
        sample = raw.read(_SAMPLE_BYTES)
        while sample.isascii() and b"\0" not in sample and (later := raw.read(_SAMPLE_BYTES)):
            sample = sample[-1000:] + later
        sample += raw.read(_SAMPLE_BYTES)
    return file.open(encoding=encoding_of(sample, named, warnings), errors="surrogateescape")


def encoding_of(sample: bytes, named: str | None, warnings: list[str]) -> str:
    """Unicode outranks a `named` encoding, so that one folder may hold files of both kinds."""
    import chardet

    found = chardet.detect(
        sample, encoding_era=chardet.EncodingEra.MODERN_WEB, prefer_superset=True, compat_names=False
    )
    if (name := found["encoding"] or "").startswith("utf") or named:
        return name if name.startswith("utf") else str(named)
    if not name:
        raise UnreadableError("is binary data, not text; if it is text, name its encoding with --encoding")
    if sample.isascii():
        return name
    # chardet takes UTF-8 with one stray byte for a code page, which would garble all the rest.
    sound = sample.decode(errors="ignore")
    if (
        len(sound.encode()) - len(sound.encode("ascii", "ignore")) >= len(sample) - len(sound.encode())
        and found["confidence"] < _SURE
    ):
        return "utf-8"
    if found["confidence"] < _DOUBTFUL:
        warnings.append("its encoding is in doubt, and it was read as Windows-1252; name another with --encoding")
        return "cp1252"
    return name
