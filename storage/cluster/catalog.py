"""A cluster's catalog, as one replica or one command sees it."""

import itertools
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import filelock

from storage.catalog.catalog import Catalog
from storage.catalog.reindexing import reindex
from storage.cluster.address import ClusterAddress
from storage.cluster.copies import Copies
from storage.cluster.disk_tier import ReplicaDisk
from storage.cluster.objects import Objects
from storage.cluster.postgres import PostgresDatabase
from storage.cluster.profiles import SharedProfiles
from storage.db.settings import StoreSettings, change_settings
from storage.db.sqlite import SqliteDatabase
from storage.durable import make_folder, write_atomically
from storage.errors import writing_to_disk

_SCRATCH_BYTES = 4 << 30


class SharedCatalog(Catalog):
    disk: ReplicaDisk

    def __init__(self, address: ClusterAddress, store: Path | None, replica: str = "", *, create: bool = True) -> None:
        """A replica keeps its files under `store`. Without one, they pass through a temporary folder."""
        with ExitStack() as stack:
            shared = PostgresDatabase(address.catalog, reindex, create=create)
            stack.callback(shared.close)
            self.objects, copies = Objects(address.object_store, shared.id), None
            if store is None:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvblend-")))
            else:
                folder, name = _take_folder(store / "replicas" / shared.id, stack)
                copies = Copies(shared, name, replica)
            self._local = SqliteDatabase(folder)
            disk = ReplicaDisk(self._local, shared, self.objects, copies)
            stack.callback(disk.close)
            if store is None:
                change_settings(self._local, max_size=_SCRATCH_BYTES)
            self._attach(shared, disk, disk)
            self.profiles = SharedProfiles(shared, self.objects)
            self._opened = stack.pop_all()

    def settings(self, **changes: Any) -> StoreSettings:
        """A cap is this disk's own. The object store has none."""
        change_settings(
            self._local, **{cap: changes.pop(cap) for cap in ("max_size", "max_tenant_size") & changes.keys()}
        )
        return super().settings(**changes)

    def close(self) -> None:
        self._opened.close()


def _take_folder(parent: Path, stack: ExitStack) -> tuple[Path, str]:
    """The first that no running replica has, so that one which restarts finds its files again. Also the disk's id."""
    with writing_to_disk():
        for folder in (parent / str(number) for number in itertools.count()):
            make_folder(folder)
            try:
                stack.enter_context(filelock.FileLock(folder / "taken", blocking=False, thread_local=False))
            except filelock.Timeout:
                continue
            break
        if not (name := folder / "id").exists():
            write_atomically(name, uuid.uuid4().hex.encode())
        return folder, name.read_text()
