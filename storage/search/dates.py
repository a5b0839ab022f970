"""Dates in their usual spellings, as terms that are the same for all of them. A change needs a migration."""

from collections.abc import Iterator
from dataclasses import dataclass

import regex

# Without case or accents, as words are compared.
_MONTH_NAMES = (
    "january jan januar janner janvier janv enero ene gennaio janeiro januari январь января",
    "february feb februar fevrier fevr febrero febbraio fevereiro februari февраль февраля",
    "march mar marz maerz mrz mars marzo marco maart marts март марта",
    "april apr avril avr abril abr aprile апрель апреля",
    "may mai mayo maggio maio mei maj май мая",
    "june jun juni juin junio giugno junho июнь июня",
    "july jul juli juillet juil julio luglio julho июль июля",
    "august aug aout agosto augustus augusti август августа",
    "september sep sept septembre septiembre settembre setembro сентябрь сентября",
    "october oct oktober okt octobre octubre ottobre outubro октябрь октября",
    "november nov novembre noviembre novembro ноябрь ноября",
    "december dec dezember dez decembre diciembre dic dicembre dezembro декабрь декабря",
)
_MONTHS = {name: number for number, names in enumerate(_MONTH_NAMES, 1) for name in names.split()}

_YEAR, _SHORT_YEAR = r"(?P<year>[12][0-9]{3})", r"(?P<year>[0-9]{2})"
_MONTH, _PADDED_MONTH = r"(?P<month>1[0-2]|0?[1-9])", r"(?P<month>1[0-2]|0[1-9])"
_DAY, _PADDED_DAY = r"(?P<day>3[01]|[12][0-9]|0?[1-9])", r"(?P<day>3[01]|[12][0-9]|0[1-9])"
_EITHER = r"(?P<day>[0-3]?[0-9])(?P<mark>[-/])(?P<other>[0-3]?[0-9])(?P=mark)"
_NAME = r"(?P<name>\L<months>)(?!\p{L})\.?"
_ORDINAL = r"(?:st|nd|rd|th|er|o|\.)?"
_GAP = r"(?:\s{1,3}(?:of|del?)\s{1,3}|,?\s{0,3}|[-/_])"
_SPELLINGS = (
    rf"{_YEAR}(?P<mark>[-/._]){_MONTH}(?P=mark){_DAY}",
    rf"(?=19|20){_YEAR}{_PADDED_MONTH}{_PADDED_DAY}",
    rf"(?:{_YEAR} ?[年년] ?)?{_MONTH} ?[月월] ?{_DAY} ?[日일号]",
    rf"{_YEAR} ?[年년] ?{_MONTH} ?[月월]",
    rf"{_DAY}\. ?{_MONTH}\. ?{_YEAR}",
    rf"{_PADDED_DAY}\.{_PADDED_MONTH}\.{_SHORT_YEAR}",
    rf"{_EITHER}(?:{_YEAR}|{_SHORT_YEAR})",
    rf"{_DAY}-{_NAME}-{_SHORT_YEAR}",
    rf"{_DAY}{_ORDINAL}{_GAP}{_NAME}(?:{_GAP}{_YEAR})?",
    rf"{_YEAR}[- ]{_NAME}[- ]{_DAY}",
    rf"{_YEAR}-{_PADDED_MONTH}",
)
_NAME_FIRST = rf"{_NAME}{_GAP}(?:{_YEAR}|(?:the )?{_DAY}{_ORDINAL}(?:(?![0-9]){_GAP}{_YEAR})?)"
_DATE = regex.compile(
    rf"(?:(?=[0-9])(?<![0-9]|[0-9][.,])(?:{'|'.join(_SPELLINGS)})|(?<!\p{{L}}){_NAME_FIRST})(?![0-9]|\.[0-9])",
    months=_MONTHS,
)
_DASHES = str.maketrans("\u2010\u2013", "--")
_LAST_SHORT_YEAR = 68  # as in POSIX


@dataclass(frozen=True)
class Date:
    """It lacks at most one of its year and its day."""

    year: int | None
    month: int
    day: int | None

    @property
    def term(self) -> str:
        return f"date {self.year or ''}-{self.month}-{self.day or ''}"

    @property
    def terms(self) -> set[str]:
        """Those by which it is found: a whole date also by its month, and without its year."""
        if self.year is None or self.day is None:
            return {self.term}
        return {self.term, Date(None, self.month, self.day).term, Date(self.year, self.month, None).term}


def dates_in(bare: str) -> Iterator[Date]:
    """Of a text without case or accents. 04/03/2026 gives both of its readings."""
    for found in _DATE.finditer(bare.translate(_DASHES)):
        year = _year(found["year"])
        day = int(found["day"]) if found["day"] else None
        if found["other"]:
            pair = (day or 0, int(found["other"]))
            yield from (Date(year, month, own) for month, own in {pair, pair[::-1]} if 0 < month <= 12 and own)
        else:
            yield Date(year, _MONTHS.get(found["name"]) or int(found["month"]), day)


def _year(digits: str | None) -> int | None:
    if digits is None:
        return None
    if len(digits) > 2:
        return int(digits)
    return int(digits) + (2000 if int(digits) <= _LAST_SHORT_YEAR else 1900)
