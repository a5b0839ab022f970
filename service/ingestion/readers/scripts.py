"""Raised, lowered and struck text. Run together with its neighbours, it would spell another number.

A reader puts such text between two noncharacters, which pass through the converter as any text does.
"""

import re

RAISED, LOWERED, STRUCK = "\ufdd0\ufdd1", "\ufdd2\ufdd3", "\ufdd4\ufdd5"

_NUMBER = re.compile(r"[-+\u2212\u2013]?\d+([.,]\d+)?|\w")
_READS_THE_SAME = re.compile(r"st|nd|rd|th|TM|\[.*\]|[^\w]*")
_LEFT_OVER = re.compile("[\ufdd0-\ufdd5\u00ad]")  # and soft hyphens


def within(text: str, marks: str) -> str:
    return f"{marks[0]}{text}{marks[1]}"


def spelled(text: str) -> str:
    """10^5, x^(n+1), H2O, 101_2 and ~~40~~."""

    def spell(found: re.Match[str]) -> str:
        marks, inner, whole = found[1] + found[3], found[2], found.string
        before, after = whole[found.start() - 1 : found.start()], whole[found.end() : found.end() + 1]
        if not (core := inner.strip()):
            return inner
        abuts = inner.endswith(core)
        if marks == STRUCK:
            return inner.replace(core, f"~~{core}~~", 1) + " " * (abuts and after.isalnum())
        if _READS_THE_SAME.fullmatch(core) or (marks == LOWERED and core.isdigit() and before.isalpha()):
            return inner + " " * (abuts and core[-1].isdigit() and after.isdigit())
        sign = "^" if marks == RAISED else "_"
        if _NUMBER.fullmatch(core):
            return inner.replace(core, sign + core, 1) + " " * (abuts and after.isalnum())
        return inner.replace(core, f"{sign}({core})", 1)

    for opening, closing in map(list, (LOWERED, RAISED, STRUCK)):
        text = text.replace(closing + opening, "")  # one run that was saved as several
        for _ in range(3):  # from the innermost outwards
            text = re.sub(f"({opening})([^{opening}{closing}]*+)({closing})", spell, text)
    return _LEFT_OVER.sub("", text)
