"""What a run of `kvblend precompute` has been asked to do."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from service.ingestion.batch.groups import GroupResult, Item
from service.ingestion.readers.records import Fields

Spread = Callable[[Iterable[list[Item]], int], Iterable[GroupResult]]
"""Has other processes compute some groups, and is told how many those are."""


@dataclass(frozen=True)
class SyncSettings:
    paths: Sequence[Path]
    fields: Fields = field(default_factory=Fields)
    source: str | None = None
    """The name of the only path. Without one, a folder is known by its path."""
    gitignore: bool = True
    dry_run: bool = False
    """It then changes nothing, and counts what it would do."""
    prune: bool = False
    kv: bool = True
    spread: Spread | None = None
    marks_file: Path | None = None
    """Without one, every file is read."""
