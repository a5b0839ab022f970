"""Amounts of text and time, as people think of them."""

CHARACTERS_A_TOKEN = 4  # in English prose
_CHARACTERS_A_PAGE = 3000  # about 500 words


def text_size(characters: float) -> str:
    megabytes, pages = characters / 1e6, characters / _CHARACTERS_A_PAGE
    return f"{megabytes:,.{1 if megabytes >= 1 else 3}f} MB of text or {pages:,.{0 if pages >= 10 else 1}f} pages"


def duration(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 120 else (1, "s")
    return f"{max(1, round(seconds / size)):,} {unit}"
