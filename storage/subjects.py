"""What a passage is about: its document's title or its file's name, and the headings that it lies under.

Subjects are indexed, so a change to them needs a migration. Labels are made anew for each prompt.
"""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from storage.document import WITH_ROWS, Document
from storage.source_code import is_source_code

_DOCUMENT_SUFFIX = re.compile(
    r"(?i)\.(te?xt|md|mdx|markdown|rst|adoc|org|x?html?|epub|pdf|(doc|ppt|xls)x?|od[tsp]|rtf|tex|vtt|srt|ipynb|eml)$"
)
_TELLING_WORD = re.compile(r"[^\W_]{3,}")
_LONGEST_PART = 200
_LONGEST_IN_LABEL, _LONGEST_LABEL = 80, 160  # characters
_OPENING_LINES = 12


def file_name(document: Document) -> str | None:
    """With its folder if its id has one, but never with a source's. A row has none: it is but a part of its file."""
    name = document.id or ""
    source = PurePosixPath((document.source or "").replace("\\", "/")).name
    is_files_id = name.endswith(source) if source else bool(_DOCUMENT_SUFFIX.search(name)) or is_source_code(name)
    if is_files_id:
        return "/".join(name.split("/")[-2:])
    if source.lower().endswith(WITH_ROWS):
        return None
    return source or None


def names_of(document: Document, own_title: str | None) -> list[str]:
    """Its title. Without one, its file's name unless that adds nothing, and then the title that its text has."""
    if document.title:
        return [document.title]
    name = _DOCUMENT_SUFFIX.sub("", file_name(document) or "")
    if own_title and all(word in own_title.casefold() for word in _TELLING_WORD.findall(name.casefold())):
        return [own_title]
    return [part for part in (name, own_title) if part]


def as_subject(parts: Iterable[str]) -> str | None:
    """A line for each, the widest first."""
    lines = (_shortened(part, _LONGEST_PART) for part in parts)
    return "\n".join(dict.fromkeys(filter(None, lines))) or None


def label_of(subject: str | None, text: str) -> str | None:
    """One short line, with what the passage's `text` does not open with. A long path loses its middle."""
    opening = {_shortened(line.strip("#= \t\r"), _LONGEST_PART) for line in text.split("\n")[:_OPENING_LINES]}
    parts = [_shortened(part, _LONGEST_IN_LABEL) for part in (subject or "").splitlines() if part not in opening]
    while len(parts) > 3 and sum(map(len, parts)) > _LONGEST_LABEL:
        del parts[2]
    return " > ".join(parts) or None


def _shortened(text: str, longest: int) -> str:
    """On one line. It keeps both ends, since long titles often differ only in the last words."""
    line = " ".join(text.split())
    if len(line) <= longest:
        return line
    return f"{line[: longest // 2]}…{line[1 - longest // 2 :]}"
