"""Keeps syncing the files that change. It asks the disk, which also works on network drives and in containers."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import NoReturn

from service.ingestion.batch.filling import Report, fill_kv
from service.ingestion.batch.groups import Spool
from service.ingestion.batch.settings import SyncSettings
from service.ingestion.batch.sync import Summary, Sync
from service.ingestion.batch.target import JobLostError, Target
from service.ingestion.readers.reading import read_corpus
from service.ingestion.readers.walking import files_under
from storage.file_stamps import FileStamp

_POLL_SECONDS = 1
_WORK_PER_LOOK = 10  # so that looking at a large folder takes a tenth of the time from the KV at most

Stamps = dict[Path, tuple[int, int, int]]

log = logging.getLogger(__name__)


class Watch:
    """Texts come first: it looks for changes between the steps of computing vectors and KV."""

    def __init__(self, target: Target, settings: SyncSettings, report: Report, show: Callable[[Summary], None]) -> None:
        self._target = target
        self._settings = settings
        self._report = report
        self._show = show
        self._synced = self._stamps()
        self._refused: set[Path] = set()
        self._spared: set[Path] = set()
        self._lacking_kv = Spool()
        self._has_work = False
        self._next_look = 0.0

    def run(self) -> NoReturn:
        try:
            self._sync(None)
            while True:
                if self._has_work:
                    self._work()
                else:
                    time.sleep(_POLL_SECONDS)
                    self._look()
        finally:
            self._lacking_kv.close()

    def _work(self) -> None:
        self._has_work = False
        items, self._lacking_kv = self._lacking_kv, Spool()
        with closing(items):
            self._target.embed(self._look_if_due)
            try:
                fill_kv(self._target, items, self._settings.spread, self._report, self._between_passes)
            except JobLostError as error:
                log.warning("%s The rest is left to demand.", error)

    def _between_passes(self) -> None:
        if self._look_if_due():
            self._target.embed(self._look_if_due)

    def _look_if_due(self) -> bool:
        if time.monotonic() < self._next_look:
            return False
        return self._look()

    def _look(self) -> bool:
        """Syncs what has changed, if all then stays as it is for a moment. Returns whether it did."""
        started = time.monotonic()
        found = self._stamps()
        pause = max(_POLL_SECONDS, _WORK_PER_LOOK * (time.monotonic() - started))
        has_changed = found != self._synced or not all(folder.exists() for folder in self._spared)
        is_ready = has_changed and self._stays(found)
        if is_ready:
            changed = {file for file, stamp in found.items() if self._synced.get(file) != stamp}
            self._synced = found
            self._sync(changed | self._refused)  # an id that was taken may be free now
        self._next_look = time.monotonic() + pause
        return is_ready

    def _stays(self, found: Stamps) -> bool:
        """A path that is missing altogether is waited for, as during a checkout."""
        if not all(path.exists() for path in self._settings.paths):
            return False
        time.sleep(_POLL_SECONDS)
        return self._stamps() == found

    def _sync(self, only: set[Path] | None) -> None:
        settings = self._settings
        sync = Sync(self._target, settings, self._report)
        if only is None:
            corpus = sync.files_to_read()
        else:
            corpus = read_corpus(settings.paths, settings.fields, only, gitignore=settings.gitignore)
        self._show(sync.store_texts(corpus, self._lacking_kv))
        self._refused, self._spared = sync.refused, sync.spared
        self._has_work = True

    def _stamps(self) -> Stamps:
        """Each file's size and times of change. It hashes none, since it runs each second."""
        found = Stamps()
        for root in (Path(os.path.abspath(path)) for path in self._settings.paths):
            files = files_under(root, gitignore=self._settings.gitignore) if root.is_dir() else [root]
            for file in files:
                if isinstance(file, Path):
                    with suppress(OSError):
                        found[Path(os.path.abspath(file))] = FileStamp.of(file).size_and_times
        return found
