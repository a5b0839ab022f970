"""Tells from a file's `stat` whether it is as it was, without reading it."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

_COARSE_TICK_NS = 10**7


@dataclass(frozen=True)
class FileStamp:
    inode: int
    size: int
    modified_ns: int
    changed_ns: int
    """Its `ctime`, which on most file systems moves with every write, and which no program can set."""
    age_ns: int = field(compare=False, repr=False)
    """How long before the stamp was taken that was."""

    @classmethod
    def of(cls, file: Path) -> Self:
        """Take it before the file is read. Raises OSError as `stat` does."""
        now = time.time_ns()
        stat = file.stat()
        return cls(
            inode=stat.st_ino,
            size=stat.st_size,
            modified_ns=stat.st_mtime_ns,
            changed_ns=stat.st_ctime_ns,
            age_ns=now - stat.st_ctime_ns,
        )

    @property
    def can_be_set_back(self) -> bool:
        """Whether other bytes could get the same stamp. Coarse times show such a file system, as FAT and SFTP are."""
        return self.changed_ns % _COARSE_TICK_NS == 0

    def shows_next_change(self, least_age_ns: int) -> bool:
        """Whether the stamp can stand for the bytes. A young file could change again within one tick of its clock."""
        return not self.can_be_set_back and self.age_ns > least_age_ns

    @property
    def size_and_times(self) -> tuple[int, int, int]:
        """For polling. Some network drives give a file another inode from one look to the next."""
        return self.size, self.modified_ns, self.changed_ns
