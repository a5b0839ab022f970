"""What a file is read into: Markdown's headings, lists, fences and tables, with no markup within a line."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

from service.ingestion.readers.scripts import spelled


@dataclass(frozen=True)
class Converted:
    text: str
    title: str | None = None
    page_starts: tuple[int, ...] = ()

    @classmethod
    def of_pages(cls, pages: Iterable[str], title: str | None = None) -> Self:
        texts = [f"{text}\n\n" if (text := spelled(page).strip("\n")) else "" for page in pages]
        whole = "".join(texts).rstrip("\n")
        starts = tuple(min(at, len(whole)) for at in accumulate(map(len, texts[:-1]), initial=0))
        return cls(whole, title, starts)


def heading(text: str, level: int) -> str:
    return f"{'#' * min(level, 6)} {' '.join(text.split())}" if text.strip() else ""


def fenced(code: str) -> str:
    fence = "~~~~" if "```" in code else "```"
    return "\n".join([fence, code.strip("\n"), fence])


def table(rows: Iterable[Sequence[str]]) -> str:
    """Every row has a cell for every column, so that each value stays under its header."""
    cells = ([" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in cells if any(row))
