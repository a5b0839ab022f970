"""Excel's number formats that add to what a cell says, and that the converter leaves out."""

import re

_LITERAL = r'\\.|"[^"]*"|[-()/ +]|[^\x00-\x7f]'
_MASK = re.compile(rf"(?:{_LITERAL})*+(?:0(?:{_LITERAL})*+){{2,}}")
_WITH_UNIT = re.compile(rf"((?:{_LITERAL})*+)(?:General|[#0,]*[#0](?:\.[#0]+)?)((?:{_LITERAL})*+)")
_LAYOUT = re.compile(
    r'(\\.|"[^"]*")|\[\$([^]"-]*)[^]]*\]|_.|(\*.)|\[(?i:black|blue|cyan|green|magenta|red|white|yellow)\]'
)
_ELAPSED = re.compile(r"(?i)\[(h+|m+|s+)\]((?::(?:mm?|ss?))*+)")
_NUMBER = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d{1,2})?")
_SECONDS = {"h": 3600, "m": 60, "s": 1}

BUILT_IN = {"46": "[h]:mm:ss"}
REGIONAL = {
    **dict.fromkeys(map(str, (*range(27, 32), 36, *range(50, 55), 57, 58, *range(71, 75), 81)), "14"),
    **dict.fromkeys(map(str, (32, 33, 75, 76)), "21"),
    **dict.fromkeys(map(str, (34, 35, 55, 56, 77)), "22"),  # dates in Japanese and Korean, and times in Chinese
}
"""The built-in dates and times of East Asia and Thailand, each with the common format that says the same."""


def shown(value: str, code: str) -> str | None:
    """An id with its leading zeros, a number with its currency or unit, or a duration. None for any other format."""
    if not _NUMBER.fullmatch(value):
        return None
    positive, *others = _LAYOUT.sub(_without_layout, code).split(";")  # for negative numbers, zero and text
    elapsed = _ELAPSED.fullmatch(positive)
    if elapsed:
        first_part, later_parts = elapsed.groups()
        return _duration(float(value), _SECONDS[first_part[0].lower()], later_parts.count(":"))
    if value.isascii() and value.isdigit() and _MASK.fullmatch(positive):
        return _in_mask(value, positive)
    found = _WITH_UNIT.fullmatch(positive)
    if not found:
        return None
    before, after = map(_spelled, found.groups())
    applies = float(value) > 0 or all(
        part.strip() in _spelled(other) for other in others[:2] for part in (before, after)
    )
    text = " ".join(f"{before}{float(value):.15g}{after}".split())
    return text if applies and any(map(str.isalpha, before + after)) else None


def _in_mask(value: str, mask: str) -> str:
    """Each 0 of the mask is a digit's place."""
    parts = re.findall(rf"{_LITERAL}|0", mask)
    places = parts.count("0")
    digits = value.zfill(places)
    filling = iter([digits[: 1 - places], *digits[1 - places :]])  # the first place takes any digits too many
    return "".join(next(filling) if part == "0" else _spelled(part) for part in parts)


def _without_layout(found: re.Match[str]) -> str:
    """A currency's tag becomes its symbol, and a filler a space."""
    literal, currency, filler = found.groups()
    if literal:
        return literal
    if currency:
        return f'"{currency}"'
    return " " if filler else ""


def _duration(days: float, unit: int, later_parts: int) -> str:
    """Such as 36:05:00. `unit` is the seconds of its first part, and each later part counts sixtieths."""
    count = round(abs(days) * 86400) * 60**later_parts // unit
    parts: list[str] = []
    for _ in range(later_parts):
        count, part = divmod(count, 60)
        parts.insert(0, f"{part:02}")
    sign = "-" if days < 0 else ""
    return sign + ":".join([str(count), *parts])


def _spelled(literals: str) -> str:
    return "".join(one[1:-1] if one.startswith('"') else one[-1] for one in re.findall(_LITERAL, literals))
