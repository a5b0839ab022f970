"""Room on a store's disk that KV and new documents may not take, so that a delete, a cancel or a start always can."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

JOURNAL = "journal"
DEFAULT_MAX_SIZE = 20 * 10**9
_LARGEST_MARGIN, _LARGEST_RESERVE, _RESERVE_STEP = 256 << 20, 64 << 20, 1 << 20


def _size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0


class Headroom:
    """The margin is left free. The reserve is a file, which is given up when something else has filled the disk."""

    def __init__(self, catalog: Path) -> None:
        self._catalog, self._root, self._reserve = catalog, (root := catalog.parent), root / "reserve"
        total = shutil.disk_usage(root).total
        self.margin, self._most_reserve = min(total // 4, _LARGEST_MARGIN), min(total // 16, _LARGEST_RESERVE)

    @property
    def _reserve_bytes(self) -> int:
        """A delete writes to the log all that it zeroes in the catalog."""
        return min(self._most_reserve, (_size(self._catalog) // _RESERVE_STEP + 1) * _RESERVE_STEP)

    @property
    def free(self) -> int:
        with suppress(OSError):  # the write that follows will say what is wrong
            return shutil.disk_usage(self._root).free
        return self.margin

    @property
    def is_exhausted(self) -> bool:
        return self.free < 2 * self._reserve_bytes

    def lacking(self, size: int) -> int:
        """The bytes to free before `size` more can be written."""
        return max(0, self.margin + size - self.free)

    def keep_reserve(self) -> None:
        if (more := self._reserve_bytes - _size(self._reserve)) > 0 and not self.lacking(more):
            with suppress(OSError), self._reserve.open("ab") as reserve:
                reserve.write(os.urandom(more))  # zeros may be compressed away

    def release_reserve_if_exhausted(self) -> None:
        if self.is_exhausted:
            with suppress(OSError):
                self._reserve.unlink()

    def rescue(self) -> None:
        """For a disk on which the catalog cannot even be opened: the oldest segment files go, without the ledger."""
        removed = []
        with suppress(OSError):
            paths = list(self._root.glob("segments/*/*.safetensors"))
            for path in sorted(paths, key=os.path.getmtime):
                if self.lacking(0):
                    path.unlink()
                    removed.append(path.stem)
        with suppress(OSError), (self._root / JOURNAL).open("a") as journal:
            journal.write("".join(f"\n{key}" for key in removed))
