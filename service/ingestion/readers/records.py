"""What goes into the reading of a corpus, and what comes out."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from storage.document import Document


@dataclass(frozen=True)
class Fields:
    """From --text-field, --id-field, --title-field, --encoding, --delimiter and --id-prefix. None means detect."""

    text: str | None = None
    id: str | None = None
    title: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    id_prefix: str = ""
    metadata: dict[str, str] = field(default_factory=dict)
    """From --metadata. It wins over a file's own, since access may depend on it."""


@dataclass(frozen=True)
class Entry:
    file: Path
    line: int | None
    document: Document


@dataclass(frozen=True)
class Problem:
    """A file, row or folder that gave no document, or with `is_warning` something to know of one that did."""

    file: Path
    line: int | None
    message: str
    is_warning: bool = False
    blank: Literal["file", "row"] | None = field(default=None, compare=False)
    """What was read without a fault, and has no text."""

    def __str__(self) -> str:
        return f"{place(self.file, self.line)}: {self.message}"


@dataclass(frozen=True)
class Skipped:
    """Something inside a folder that is not read, as a rule since it is of an unknown kind."""

    file: Path
    is_barred: bool = False
    """Whether it must not be stored: git ignores it, or it holds a secret."""
    is_empty: bool = field(default=False, compare=False)


class UnreadableError(Exception):
    """Ends the reading of one file or row. It becomes a Problem."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


class BlankError(UnreadableError):
    """A file or row is sound, and has no text."""


def printable(name: str | Path) -> str:
    """A file's name, with each byte that is not UTF-8 written as \\xNN."""
    return os.fsencode(name).decode(errors="backslashreplace")


def place(file: Path, line: int | None) -> str:
    return printable(file) if line is None else f"{printable(file)}:{line}"
