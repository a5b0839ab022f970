"""RTF. What striprtf would flatten is first written out: headings, tables, notes, and raised or struck runs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from striprtf.striprtf import remove_pict_groups, rtf_to_text

from service.ingestion.readers import markdown
from service.ingestion.readers.markdown import LINE_BREAK, Converted
from service.ingestion.readers.records import UnreadableError
from service.ingestion.readers.scripts import LOWERED, RAISED, STRUCK, spelled

_TOKEN = re.compile(r"\\([a-z]{1,32})(-?\d{1,10})? ?|\\'[0-9a-f]{2}|\\.|[{}]|[^\\{}]++", re.IGNORECASE | re.DOTALL)
_CELL, _LEVEL = "\ufdda", "\ufddb"  # noncharacters, as in scripts.py
_SCRIPTS = {"super": RAISED, "sub": LOWERED, "nosupersub": ""}
_WITHOUT_TEXT = ("pict", "objdata", "fldinst", "stylesheet", "listtable")


@dataclass(frozen=True)
class _Format:
    """It holds to the end of its group."""

    script: str = ""
    strike: str = ""
    is_hidden: bool = False
    is_skipped: bool = False
    is_in_table: bool = False
    is_in_note: bool = False


def read_rtf(file: Path) -> Converted:
    source = file.read_bytes().removeprefix(b"\xef\xbb\xbf").lstrip()
    if not source.startswith(b"{\\rtf"):
        raise UnreadableError("is damaged or is not an RTF file")
    try:
        text = remove_pict_groups(source.decode("utf-8" if b"\\bin" not in source else "ascii"))
    except UnicodeDecodeError:  # the bytes are in its own code page, as escaped ones are
        text = remove_pict_groups(source.decode("latin-1"))
        text = re.sub("[\x80-\xff]", lambda found: f"\\'{ord(found[0]):x}", text)
    try:
        text = rtf_to_text("".join(_marked(text.replace("{\\*\\footnote", "{\\footnote"))))
        text = text.encode("utf-16", "surrogatepass").decode("utf-16")  # RTF writes an emoji as two halves
    except (UnicodeError, LookupError) as error:
        raise UnreadableError(f"has characters that are not in its code page ({error}); save it as .docx") from error
    return Converted(spelled("\n\n".join(filter(None, _blocks(text)))))


def _marked(source: str) -> Iterator[str]:
    """The source's tokens, without hidden text, and with marks where a raised, lowered or struck run starts or ends."""
    outer: list[_Format] = []
    new = _Format()
    for found in _TOKEN.finditer(source):
        old = new
        token, word, number = found[0], found[1], found[2]
        if token == "{":
            outer.append(old)
        elif token == "}":
            new = outer.pop() if outer else old
            if old.is_in_note and not new.is_in_note:
                token = "]}"
        elif word and word != "u":
            new = _changed(old, word, is_on=number != "0")
            token = _written(token, word, number, old)
        elif token != "\\*" and (old.is_hidden or old.is_skipped):
            token = ""
        if (old.script, old.strike) == (new.script, new.strike):
            yield token
        else:
            closing = old.script[1:] + old.strike[1:]
            opening = new.strike[:1] + new.script[:1]
            yield closing + token + opening


def _changed(old: _Format, word: str, is_on: bool) -> _Format:
    if word in _SCRIPTS:
        return replace(old, script=_SCRIPTS[word] if is_on else "")
    if word in ("strike", "striked"):
        return replace(old, strike=STRUCK if is_on else "")
    if word in ("v", "deleted"):
        return replace(old, is_hidden=is_on)
    if word == "plain":
        return replace(old, script="", strike="", is_hidden=False)
    if word in ("intbl", "pard") and not old.is_in_note:
        return replace(old, is_in_table=word == "intbl")
    if word == "footnote":
        return replace(old, script="", is_in_note=True)
    return replace(old, is_skipped=True) if word in _WITHOUT_TEXT else old


def _written(token: str, word: str, number: str | None, format: _Format) -> str:
    if word == "footnote":
        return " [Note: "
    if word == "cell":
        return _CELL
    if word == "outlinelevel" and number and 0 <= int(number) < 9:
        return _LEVEL * (int(number) + 1)
    if word in ("line", "nestcell") or (word == "par" and (format.is_in_table or format.is_in_note)):
        return LINE_BREAK
    return f"{token.rstrip()} "  # the text that parted it from the next may be hidden


def _blocks(text: str) -> Iterator[str]:
    for is_table, lines in groupby(text.split("\n"), lambda line: _CELL in line):
        if is_table:
            yield markdown.table(line.replace(_LEVEL, "").split(_CELL)[:-1] for line in lines)
            continue
        for line in lines:
            levels = re.findall(f"{_LEVEL}+", line)
            words = line.replace(_LEVEL, "").strip()
            yield markdown.heading(words, len(levels[-1])) if levels else markdown.with_breaks(words)
