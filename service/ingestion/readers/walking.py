"""Finds the files in a folder, in a fixed order, and which of them a sync must leave out."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

from service.ingestion.readers.records import Problem, Skipped

_HIDDEN_AND_LOCKS = (".", "~$")


def is_store(folder: Path) -> bool:
    return os.path.isfile(folder / "catalog.sqlite")


@dataclass(frozen=True)
class _Rules:
    folder: Path
    patterns: GitIgnoreSpec


def _rules_in(folder: Path) -> list[_Rules]:
    with suppress(OSError):
        patterns = GitIgnoreSpec([])
        for line in (folder / ".gitignore").read_text("utf-8-sig", "surrogateescape").splitlines():
            with suppress(ValueError):  # git passes over a bad pattern too
                patterns += GitIgnoreSpec.from_lines([line])
        return [_Rules(folder, patterns)]
    return []


def _is_ignored(path: Path, rules: Sequence[_Rules]) -> bool:
    """The nearest file that speaks of it decides."""
    if not rules:
        return False
    end = "/" if os.path.isdir(path) else ""
    for nearest in reversed(rules):
        verdict = nearest.patterns.check_file(path.relative_to(nearest.folder).as_posix() + end).include
        if verdict is not None:
            return verdict
    return False


def _rules_above(folder: Path) -> list[_Rules]:
    """Those of the repository around it. None count if they leave out the folder itself, since it was asked for."""
    chain = [folder, *folder.parents]
    top = next((count for count, one in enumerate(chain) if os.path.exists(one / ".git")), 0)
    rules: list[_Rules] = []
    for count in range(top, 0, -1):
        rules += _rules_in(chain[count])
        if _is_ignored(chain[count - 1], rules):
            return []
    return rules


def files_under(folder: Path, *, gitignore: bool = True) -> Iterator[Path | Problem | Skipped]:
    """Follows links, except those that lead back up. A broken link is given as a file, so that it gets reported."""
    return _walk(folder, (), _rules_above(folder) if gitignore else None)


def _walk(folder: Path, ancestors: tuple[Path, ...], rules: list[_Rules] | None) -> Iterator[Path | Problem | Skipped]:
    real = Path(os.path.realpath(folder))
    if is_store(folder) or any(ancestor.is_relative_to(real) for ancestor in ancestors):
        return
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        yield Problem(folder, None, f"the folder cannot be listed: {error.strerror}")
        return
    if rules is not None:
        rules = rules + _rules_in(folder)
    for path in (folder / name for name in names if not name.startswith(_HIDDEN_AND_LOCKS)):
        if _is_ignored(path, rules or ()):
            yield Skipped(path, is_barred=True)
        elif os.path.isdir(path):
            yield from _walk(path, (*ancestors, real), rules)
        elif os.path.isfile(path) or not os.path.exists(path):
            yield path
