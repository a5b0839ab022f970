"""Segment files in sharded folders, under caps on their bytes. Any thread of any process may use it.

A change to the files is made under the store's lock, and their names are first put in a journal. The ledger is then
brought in line with the disk for those names, by this process or, if it is killed, by the next to take the lock.
"""

import fcntl
import logging
import os
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from storage.db.schema import garbage
from storage.db.settings import read_settings
from storage.db.sqlite import SqliteDatabase
from storage.durable import make_folder, sync_folder, write_synced
from storage.errors import DamagedSegmentError, DoesNotFitError, StoreFullError, writing_to_disk
from storage.headroom import JOURNAL
from storage.kv import ledger
from storage.kv.eviction import Eviction
from storage.kv.heat import NEVER_USED, added
from storage.kv.ledger import NOBODY, Owner
from storage.kv.references import garbage_in_parts, unused
from storage.kv.segment_format import check_file

ASIDE = ".damaged"
"""Ends the ledger's name for a file that was set aside."""

log = logging.getLogger(__name__)


class DiskTier:
    def __init__(self, database: SqliteDatabase) -> None:
        self.root, self._database = database.root, database
        self._incoming, self._journal = self.root / "incoming", self.root / JOURNAL
        self._uses: dict[str, float] = {}
        self._owners: dict[str, Owner] = {}
        self._unsettled: set[str] = set()
        self.headroom, self.evictions = database.headroom, 0
        database.evict = self.regain_headroom

    def check(self) -> None:
        self._database.check()

    def path(self, name: str) -> Path:
        if name.endswith(ASIDE):
            return self.root / "damaged" / name
        return self.root / "segments" / name[:2] / f"{name}.safetensors"

    def has(self, key: str) -> bool:
        return os.path.isfile(self.path(key))

    def open(self, key: str) -> BinaryIO:
        """No process evicts the file while it is open."""
        file = self.path(key).open("rb", buffering=0)
        with suppress(OSError):  # it is being evicted, and stays readable through this handle
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return file

    def damage(self, key: str) -> DamagedSegmentError | None:
        """Reads the whole file."""
        try:
            check_file(self.path(key), key)
        except DamagedSegmentError as error:
            return error
        return None

    def note_use(self, key: str) -> None:
        """It reaches the ledger with the next write or `tidy`, so that a query never waits for the lock."""
        self._uses[key] = added(self._uses.get(key, NEVER_USED), time.time())

    def note_owner(self, key: str, owner: Owner) -> None:
        """It reaches the ledger as a use does."""
        self._owners[key] = owner if owner.heat is not None else replace(owner, heat=time.time())

    def write(self, key: str, content: bytes, owner: Owner = NOBODY) -> None:
        """When this returns the file is durable. A cap evicts others only once its bytes are safely on the disk."""
        self.make_free(len(content), owner)
        temporary, path = self._incoming / f"{uuid.uuid4().hex}.tmp", self.path(key)
        with writing_to_disk(), self.filling():
            try:
                write_synced(temporary, content)
                make_folder(path.parent)
                with self._database.lock():
                    self._make_room(len(content), owner, key)
                    with self.changing([key]):
                        temporary.replace(path)
                        self.note_owner(key, owner)
            finally:
                temporary.unlink(missing_ok=True)
            sync_folder(path.parent)

    @contextmanager
    def filling(self) -> Iterator[None]:
        """Tells `gc` that files which no document has yet are about to be claimed."""
        with self._folder_lock() as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            yield

    def clear_incoming(self) -> bool:
        """Removes what killed writers left. False, having done nothing, if any process is filling the store."""
        with self._folder_lock() as descriptor:
            if free := _try_exclusive(descriptor):
                for path in self._incoming.iterdir():
                    path.unlink()
            return free

    @contextmanager
    def _folder_lock(self) -> Iterator[int]:
        self.check()  # or this would make the store's folder anew
        with writing_to_disk():
            make_folder(self._incoming)
            descriptor = os.open(self._incoming, os.O_RDONLY)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def set_aside(self, key: str) -> None:
        """Moves a damaged file to where it is never read, and is the first to be evicted."""
        with writing_to_disk(), self._database.lock():
            if self.has(key) and self.damage(key):  # another process may have rebuilt it meanwhile
                make_folder(self.path(key + ASIDE).parent)
                with self.changing([key, key + ASIDE]):
                    self.path(key).replace(self.path(key + ASIDE))
                    self.note_owner(key + ASIDE, Owner(heat=NEVER_USED))

    def remove(self, names: Collection[str]) -> None:
        with self.changing(names):
            for name in names:
                try:
                    self.path(name).unlink(missing_ok=True)
                except OSError as error:
                    log.warning("Segment %s cannot be removed: %s", name, error.strerror)

    def _remove_with_damaged(self, keys: Collection[str]) -> None:
        """Most of a large document's segments have never had a file."""
        names = [key + ending for key in keys for ending in ("", ASIDE)]
        with self._database.lock():
            with self._database.transaction() as connection:
                listed = ledger.listed(connection, names)
            self.remove([name for name in names if name in listed or self.has(name)])

    def abandon(self, keys: Collection[str]) -> None:
        """Removes those of the files that nothing uses. It needs no room on the disk."""
        with self._database.lock():
            with self._database.transaction() as connection:
                free = unused(connection, keys)
            self.remove(free)

    def sweep(self, awaiting: Collection[str] = ()) -> None:
        """Removes the files that changes to the catalog have let go of, unless they have been claimed again.

        Afterwards no other process is still removing any of `awaiting`. Here the store's lock sees to that.
        """
        for keys in garbage_in_parts(self._database):
            with self._database.lock():
                with self._database.transaction() as connection:
                    free = unused(connection, keys)
                self._remove_with_damaged(free)
                with self._database.writing() as connection:
                    connection.execute(garbage.delete().where(garbage.c.key.in_(keys)))

    def tidy(self) -> None:
        """Finishes what a killed process began, records uses, and evicts down to the cap."""
        self.sweep()
        self.trim()

    def trim(self, *, each_tenant: bool = False) -> None:
        """`each_tenant` is for when their cap may have been lowered."""
        with self._database.lock():
            self.headroom.release_reserve_if_exhausted()
            with self._database.transaction() as connection:
                cap = read_settings(connection).max_tenant_size if each_tenant else None
                tenants = [] if cap is None else ledger.tenants_over(connection, cap)
            for tenant in (*tenants, None):
                with suppress(StoreFullError):
                    self._make_room(0, Owner(tenant))
            self.headroom.keep_reserve()
            if self._database.needs_scrub:
                self._database.scrub()

    def used_bytes(self) -> int:
        with self._database.transaction() as connection:
            return ledger.bytes_used(connection)

    def cap(self) -> int | None:
        with self._database.transaction() as connection:
            return read_settings(connection).max_size

    def has_room(self, size: int, owner: Owner) -> bool:
        """Whether a write could make room for so many bytes."""
        with self._database.transaction() as connection:
            plan = Eviction(connection, lambda _: False, owner)
            plan.under_caps(size)
            plan.on_disk(self.headroom.lacking(size))
        return plan.obstacle is None

    def room(self, tenant: int, cap: int | None = None) -> int:
        """The bytes that the tenant can write without evicting. `cap` stands in for the store's own."""
        with self._database.transaction() as connection:
            settings, rooms = read_settings(connection), [self.headroom.free - self.headroom.margin]
            caps = ((settings.max_size if cap is None else cap, None), (settings.max_tenant_size, tenant))
            rooms += [most - ledger.bytes_used(connection, whose) for most, whose in caps if most is not None]
        return max(0, min(rooms))

    def make_free(self, size: int, owner: Owner = NOBODY) -> None:
        """Evicts until so many bytes can be written and the headroom be left, or raises StoreFullError."""
        if self.headroom.lacking(size):
            self._evict(size, owner, lambda plan: plan.on_disk(self.headroom.lacking(size)))

    def regain_headroom(self) -> None:
        """As far as evicting can."""
        with suppress(StoreFullError):
            self.make_free(0)

    def _make_room(self, size: int, owner: Owner, replacing: str | None = None) -> None:
        replaced = (replacing and self._size(replacing)) or 0
        self._evict(size, owner, lambda plan: plan.under_caps(size - replaced), replacing)

    def _evict(self, size: int, owner: Owner, choose: Callable[[Eviction], None], spared: str | None = None) -> None:
        """For a `size` that cannot be made to fit, it evicts nothing."""
        with self._database.lock():
            with suppress(StoreFullError):
                self.settle()
            with self._database.transaction() as connection:
                gone = self._unsettled
                choose(plan := Eviction(connection, lambda n: n == spared or n in gone or self._in_use(n), owner))
            if not (plan.obstacle and size):
                self.evictions += len(plan.victims)
                self.remove(plan.victims)
        if plan.obstacle:
            raise DoesNotFitError(f"{size:,} more bytes do not fit in {plan.obstacle}.")

    def _in_use(self, name: str) -> bool:
        with suppress(OSError), self.path(name).open("rb", buffering=0) as file:
            return not _try_exclusive(file.fileno())
        return False

    @contextmanager
    def changing(self, names: Collection[str]) -> Iterator[None]:
        """Whatever happens to these files inside, the ledger follows."""
        with self._database.lock():
            # On a full disk, files must still be removable.
            with suppress(OSError), self._journal.open("a") as journal:
                journal.write("".join(f"\n{name}" for name in names))
            try:
                yield
            finally:
                self.settle(names)

    def settle(self, changed: Collection[str] = ()) -> None:
        """For a caller that holds the lock: brings the ledger in line with the disk, for these and the journal's."""
        self._unsettled.update(changed)  # a full disk may take neither the journal's nor the ledger's note of them
        names = {*self._unsettled}
        with suppress(FileNotFoundError):
            names.update(self._journal.read_text(errors="replace").replace("\0", "").split())
        uses = {key: self._uses.pop(key) for key in list(self._uses)}
        owners = dict(self._owners)
        if names or uses or owners:
            with self._database.transaction() as connection:
                ledger.record(connection, {name: self._size(name) for name in names})
                ledger.assign(connection, owners)
                ledger.count_uses(connection, uses)
            self._unsettled.clear()
            for key in owners:
                del self._owners[key]
            self._journal.unlink(missing_ok=True)

    def _size(self, name: str) -> int | None:
        with suppress(OSError):
            return self.path(name).stat().st_size
        return None


def _try_exclusive(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
