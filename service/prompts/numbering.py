"""Finds the line numbers that an agent's tools put before a file's lines, as `cat -n` and `grep -n` do."""

import re
from collections.abc import Iterator
from itertools import groupby

from service.prompts.messages import Run

# A tool result may be JSON, where the line's end, a tab and an arrow are escaped.
_NUMBER = re.compile(
    r"(?:^|(?<=\\n)|(?<=\": \")|(?<=\":\")) {0,12}L?(\d{1,7})(?:\t|\\t|\\u2192| ?[|\u2192\u2502]|[:.)-]|(?= )|$)",
    re.MULTILINE,
)
_FEWEST_LINES = 3


def line_numbers(text: str) -> Iterator[Run]:
    """Each with its padding and its separator. Only numbers that count up by one from line to line are taken."""

    def number_less_index(pair: tuple[int, re.Match[str]]) -> int:  # it stays the same while they count up
        index, found = pair
        return int(found[1]) - index

    for _, counting in groupby(enumerate(_NUMBER.finditer(text)), number_less_index):
        runs = [found.span() for _, found in counting]
        if len(runs) >= _FEWEST_LINES:
            yield from runs


def without_line_numbers(text: str) -> str:
    """Spaces take their place, so all else stays where it is."""
    parts, at = [], 0
    for start, end in line_numbers(text):
        parts += [text[at:start], " " * (end - start)]
        at = end
    return "".join([*parts, text[at:]])
