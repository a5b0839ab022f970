"""Raised, lowered and struck text. Run together with its neighbours, it would spell another number.

A reader puts such text between two noncharacters, which pass through the converter as any text does.
"""

import re

# Each is an opening and a closing mark.
RAISED = "\ufdd0\ufdd1"
LOWERED = "\ufdd2\ufdd3"
STRUCK = "\ufdd4\ufdd5"

_NUMBER = re.compile(r"[-+\u2212\u2013]?\d+([.,]\d+)?|\w")
_READS_THE_SAME = re.compile(r"st|nd|rd|th|TM|\[.*\]|[^\w]*")
_LEFT_OVER = re.compile("[\ufdd0-\ufdd5\u00ad]")  # and soft hyphens


def within(text: str, marks: str) -> str:
    return f"{marks[0]}{text}{marks[1]}"


def spelled(text: str) -> str:
    """10^5, x^(n+1), H2O, 101_2 and ~~40~~."""
    for opening, closing in map(list, (LOWERED, RAISED, STRUCK)):
        text = text.replace(closing + opening, "")  # one run that was saved as several
        for _ in range(3):  # from the innermost outwards
            text = re.sub(f"({opening})([^{opening}{closing}]*+)({closing})", _spell_run, text)
    return _LEFT_OVER.sub("", text)


def _spell_run(found: re.Match[str]) -> str:
    """`found` has an opening mark, the run and a closing mark. A space parts the run from what would run on."""
    opening, inner, closing = found.groups()
    marks = opening + closing
    core = inner.strip()
    if not core:
        return inner
    before = found.string[found.start() - 1 : found.start()]
    after = found.string[found.end() : found.end() + 1]
    abuts = inner.endswith(core)
    gap = " " if abuts and after.isalnum() else ""
    if marks == STRUCK:
        return inner.replace(core, f"~~{core}~~", 1) + gap
    if _READS_THE_SAME.fullmatch(core) or (marks == LOWERED and core.isdigit() and before.isalpha()):
        digits_meet = abuts and core[-1].isdigit() and after.isdigit()
        return f"{inner} " if digits_meet else inner
    sign = "^" if marks == RAISED else "_"
    if _NUMBER.fullmatch(core):
        return inner.replace(core, sign + core, 1) + gap
    return inner.replace(core, f"{sign}({core})", 1)
