"""Excel's number formats that add to what a cell says, and that the converter leaves out."""

import re

_LITERAL = r'\\.|"[^"]*"|[-()/ +]'
_MASK = re.compile(rf"(?:{_LITERAL})*+(?:0(?:{_LITERAL})*+){{2,}}")
_WITH_UNIT = re.compile(rf"(?:General|[#0,]*[#0](?:\.[#0]+)?)((?:{_LITERAL})++)")


def shown(value: str, code: str) -> str | None:
    """A postcode or an id with its leading zeros, or a number with its unit. None for any other format."""
    positive, *others = code.split(";")  # for negative numbers, zero and text
    if value.isascii() and value.isdigit() and _MASK.fullmatch(positive):
        parts = re.findall(rf"{_LITERAL}|0", positive)
        digits = value.zfill(places := parts.count("0"))
        filling = iter([digits[: 1 - places], *digits[1 - places :]])  # the first place takes any digits too many
        return "".join(next(filling) if part == "0" else _spelled(part) for part in parts)
    if (found := _WITH_UNIT.fullmatch(positive)) and re.fullmatch(r"-?\d+(\.\d+)?([eE][-+]?\d+)?", value):
        unit = "".join(map(_spelled, re.findall(_LITERAL, found[1])))
        applies = float(value) > 0 or all(found[1] in other for other in others[:2])
        return f"{float(value):.15g}{unit}" if applies and any(map(str.isalpha, unit)) else None
    return None


def _spelled(literal: str) -> str:
    return literal[1:-1] if literal.startswith('"') else literal[-1]
