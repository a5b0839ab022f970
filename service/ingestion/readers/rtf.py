"""RTF. What striprtf would flatten or drop is first written out: headings, tables, notes, text boxes and formulas."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from docling.backend.utils.symbol_fonts import SYMBOL_FONT_TO_UNICODE
from striprtf.striprtf import font_table_group, remove_pict_groups, rtf_to_text

from service.ingestion.readers import markdown, rtf_tables
from service.ingestion.readers.markdown import LINE_BREAK, Converted
from service.ingestion.readers.records import UnreadableError
from service.ingestion.readers.scripts import LOWERED, RAISED, STRUCK, spelled, within

_TOKEN = re.compile(r"\\([a-z]{1,32})(-?\d{1,10})? ?|\\'[0-9a-f]{2}|\\\r\n|\\.|[{}]|[^\\{}]++", re.I | re.DOTALL)
_HEADING_STYLE = re.compile(r"(?i)\{\\s(\d++)[^;{}]{0,1000}?heading ([1-9])[;,]")
_SYMBOL_FONT = re.compile(r"\\f(\d++)[^;]{0,200}?[ }]Symbol[;{]")
_SYMBOL_FIELD = re.compile(r'\{\\\*\\fldinst[^{}]{0,200}?\{?[^{}]{0,200}?SYMBOL (\d{1,3}) \\\\f "Symbol"')
_SYMBOLS: dict[int, str] = {code: sign for code, sign in SYMBOL_FONT_TO_UNICODE.items() if sign != chr(code)}
_PRIVATE_SYMBOLS = {0xF000 + code: sign for code, sign in SYMBOL_FONT_TO_UNICODE.items()}
# A character of two bytes may have its second as it is, and striprtf decodes only escaped ones together.
_SECOND_BYTE = re.compile(r"\\\\|(\\'[89a-fA-F][0-9a-fA-F])(?:\\([\\{}])|([@-Z\[\]-z|~]))")
_LEVEL = "\ufddb"  # a noncharacter, as in scripts.py. A heading ends with as many as its level.
_SCRIPTS = {"super": RAISED, "sub": LOWERED, "nosupersub": ""}
_SHIFTS = {"up": RAISED, "dn": LOWERED}
_SHIFTED_CHARACTERS = 4  # a longer run that is moved off the line is layout
_WITHOUT_TEXT = ("pict", "objdata", "fldinst", "stylesheet", "listtable", "mlimLoc")
_PLAIN_GROUPS = (
    "pntext shp shpgrp shpinst mmath moMath moMathPara mr me mf msSup msSub msSubSup msPre mfunc macc mbar mbox"
    " mborderBox mnary mnaryPr mchr mlimlow mlimupp meqArr mm"
)
_AROUND = dict.fromkeys(_PLAIN_GROUPS.split(), ("", "")) | {
    "footnote": (" [Note: ", "]"),
    "shptxt": (LINE_BREAK, LINE_BREAK),
    "mnum": ("(", ")"),
    "mden": ("/(", ")"),
    "mrad": ("√(", ")"),
    "md": ("(", ")"),
    "mfName": ("", " "),
    "mmr": ("", "; "),
    "msup": (RAISED[0], RAISED[1]),
    "mdeg": (RAISED[0], RAISED[1]),
    "msub": (LOWERED[0], LOWERED[1]),
    "mlim": (LOWERED[0], LOWERED[1]),
}
"""The groups that striprtf would skip, and what is written before and after their content."""
_OPTIONAL_GROUP = re.compile(rf"\\\*\s*+(?=\\(?:{'|'.join(_AROUND)})(?![a-zA-Z]))")


@dataclass(frozen=True)
class _Format:
    """It holds to the end of its group."""

    script: str = ""
    shift: str = ""
    strike: str = ""
    level: int = 0
    row: rtf_tables.Row = rtf_tables.NO_CELLS
    ending: str = ""
    """Of this group alone."""
    is_symbol: bool = False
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
    text = _SYMBOL_FIELD.sub(lambda found: chr(0xF000 + int(found[1])) + found[0], _OPTIONAL_GROUP.sub("", text))
    try:
        text = rtf_to_text(_SECOND_BYTE.sub(_escaped, "".join(_Source(text).marked())))
        text = text.encode("utf-16", "surrogatepass").decode("utf-16")  # RTF writes an emoji as two halves
    except (UnicodeError, LookupError) as error:
        raise UnreadableError(f"has characters that are not in its code page ({error}); save it as .docx") from error
    text = re.sub(r"(?<=\[Note: ) +", "", text.translate(_PRIVATE_SYMBOLS)).replace(f"{LINE_BREAK}]", "]")
    return Converted(spelled("\n\n".join(filter(None, _blocks(text)))))


def _escaped(found: re.Match[str]) -> str:
    return f"{found[1]}\\'{ord(found[2] or found[3]):x}" if found[1] else found[0]


class _Source:
    def __init__(self, text: str) -> None:
        self._text = text
        self._levels = {style: int(level) for style, level in _HEADING_STYLE.findall(text)}
        self._symbol_fonts = _SYMBOL_FONT.findall(font_table_group(text))

    def marked(self) -> Iterator[str]:
        """Its tokens, without hidden text, and with marks where a raised, lowered or struck run starts or ends."""
        outer: list[_Format] = []
        new = _Format()
        for found in _TOKEN.finditer(self._text):
            old = new
            token, word, number = found[0], found[1], found[2]
            if token in ("\\\n", "\\\r", "\\\r\n"):  # as TextEdit ends a paragraph
                token, word = "\\par", "par"
            if token == "{":
                outer.append(old)
                new = replace(old, ending="") if old.ending else old
            elif token == "}":
                new = outer.pop() if outer else old
                token = old.ending + token
            elif word and word != "u":
                new = self._changed(old, word, number)
                token = _written(token, word, old)
            elif token != "\\*" and (old.is_hidden or old.is_skipped):
                token = ""
            elif not word:
                token = _shown(token, old)
            if (old.script, old.strike) == (new.script, new.strike):
                yield token
            else:
                closing = old.script[1:] + old.strike[1:]
                opening = new.strike[:1] + new.script[:1]
                yield closing + token + opening

    def _changed(self, old: _Format, word: str, number: str | None) -> _Format:
        is_on = number != "0"
        if word in _SCRIPTS:
            return replace(old, script=_SCRIPTS[word] if is_on else "")
        if word in _SHIFTS:
            return replace(old, shift=_SHIFTS[word] if is_on else "")
        if word in ("strike", "striked"):
            return replace(old, strike=STRUCK if is_on else "")
        if word in ("v", "deleted"):
            return replace(old, is_hidden=is_on)
        if word == "f":
            return replace(old, is_symbol=number in self._symbol_fonts)
        if word == "plain":
            return replace(old, script="", shift="", strike="", is_hidden=False, is_symbol=False)
        if word == "pard":
            return replace(old, is_in_table=False, level=0)
        if word == "intbl":
            return replace(old, is_in_table=True)
        if word == "s" and number in self._levels:
            return replace(old, level=self._levels[number])
        if word == "outlinelevel" and number:
            return replace(old, level=int(number) + 1 if 0 <= int(number) < 9 else 0)
        if word in rtf_tables.WORDS:
            return replace(old, row=old.row.after(word, int(number or 0)))
        if word in ("footnote", "shptxt"):
            return replace(old, script="", is_in_note=True, ending=_AROUND[word][1])
        if word in _AROUND:
            return replace(old, ending=_AROUND[word][1])
        return replace(old, is_skipped=True) if word in _WITHOUT_TEXT else old


def _shown(text: str, format: _Format) -> str:
    """In the Symbol font, the "m" of "5 mg" is a µ."""
    if format.is_symbol and text.startswith("\\'") and len(text) == 4:
        return _SYMBOLS.get(int(text[2:], 16), text)
    if text.startswith("\\"):
        return text
    if format.is_symbol:
        text = text.translate(_SYMBOLS)
    is_shifted = format.shift and not format.script and 0 < len(text.strip()) <= _SHIFTED_CHARACTERS
    return within(text, format.shift) if is_shifted and text.strip() != "?" else text


def _written(token: str, word: str, format: _Format) -> str:
    if word in _AROUND:
        return _AROUND[word][0]
    if word == "cell":
        return rtf_tables.CELL
    if word == "row":
        return f"{format.row}\\row "
    if word in ("line", "nestcell") or (word == "par" and (format.is_in_table or format.is_in_note)):
        return LINE_BREAK
    if word == "par":
        return f"{_LEVEL * format.level}\\par "
    return f"{token.rstrip()} "  # the text that parted it from the next may be hidden


def _blocks(text: str) -> Iterator[str]:
    for is_table, lines in groupby(text.split("\n"), lambda line: rtf_tables.CELL in line):
        if is_table:
            yield markdown.table(rtf_tables.rows_of(lines))
            continue
        for line in lines:
            level = line.count(_LEVEL)
            words = line.replace(_LEVEL, "").strip()
            yield markdown.heading(words, level) if level else markdown.with_breaks(words)
