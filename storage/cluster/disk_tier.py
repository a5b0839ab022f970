"""A replica's disk, as a cache of the object store. The shared catalog says which files are still wanted."""

import logging
import threading
import time
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

import sqlalchemy as sa

from storage.cluster.copies import Copies, make_due
from storage.cluster.objects import Objects
from storage.cluster.postgres import PostgresDatabase
from storage.db.schema import documents, garbage, learned, segments
from storage.db.sqlite import SqliteDatabase
from storage.errors import StoreError, StoreFullError, UnreachableError
from storage.keys import place_of
from storage.kv import ledger
from storage.kv.disk_tier import ASIDE, DiskTier
from storage.kv.ledger import NOBODY, Owner
from storage.kv.references import garbage_in_parts, in_parts, let_go, unused

UNCLAIMED_FOR = timedelta(days=1)
"""How long KV may wait for its document, which is entered only once all of a call's KV is there."""
_FETCHES = 8
_RETRY_SECONDS = 10  # after the object store has refused a delete

log = logging.getLogger(__name__)


class ReplicaDisk(DiskTier):
    """It is also the `RemoteTier`. The ledger and the cap are in `local`. Take the shared lock before its lock."""

    def __init__(
        self, local: SqliteDatabase, shared: PostgresDatabase, objects: Objects, copies: Copies | None
    ) -> None:
        """Without `copies` it is a command's scratch folder, which the catalog does not hear of."""
        super().__init__(local)
        self._shared, self._objects, self._copies = shared, objects, copies
        self._threads = ThreadPoolExecutor(_FETCHES, "kvblend-fetch")
        self._fetches: dict[str, Future[bool]] = {}
        self._starting = threading.Lock()
        self._refused: dict[str, float] = {}

    def write(self, key: str, content: bytes, owner: Owner = NOBODY) -> None:
        self._write(key, content, owner, UNCLAIMED_FOR)

    def _write(self, key: str, content: bytes, owner: Owner, due_in: timedelta) -> None:
        """The catalog hears of the file first, so that no crash can hide it from a delete."""
        owner = replace(owner, heat=None)  # however cold it is, it has to pass through this disk
        if self._copies:
            self._copies.add([key], UNCLAIMED_FOR)
        super().write(key, content, owner)
        if self._copies and due_in != UNCLAIMED_FOR:
            self._copies.add([key], due_in)

    def remove(self, names: Collection[str]) -> None:
        super().remove(names)
        if self._copies:
            with suppress(UnreachableError):  # a row too many only misleads the routing
                self._copies.drop(
                    {name.removesuffix(ASIDE) for name in names if not self.has(name.removesuffix(ASIDE))}
                )

    def has_room(self, size: int, owner: Owner) -> bool:
        return super().has_room(size, replace(owner, heat=None))

    def holds(self, key: str) -> bool:
        return self._objects.has(key)

    def publish(self, key: str) -> None:
        if not self._objects.has(key):
            try:
                content = self.path(key).read_bytes()
            except OSError as error:
                message = "A segment was evicted before it reached the object store. Raise --max-store-size."
                raise StoreFullError(message) from error
            self._objects.put(key, content)

    def offer(self, key: str) -> None:
        if self.has(key):
            with suppress(StoreError):
                self.publish(key)
                self.abandon([key])  # if its document has gone meanwhile

    def fetch(self, keys: Collection[str]) -> dict[str, Future[bool]]:
        """While the object store is down nothing is tried, so no query waits for it. `tidy` notices its return."""
        if self._objects.down or not (absent := {key for key in keys if not self.has(key)}):
            return {}
        for key in set(keys) - absent:
            self.note_use(key)  # or the others' arrival could evict it
        with self._shared.transaction() as connection:
            wanted = _owners(connection, absent)
        with self._starting:
            self._fetches = {key: fetch for key, fetch in self._fetches.items() if not fetch.done()}
            self._fetches |= {
                key: self._threads.submit(self._fetch, key, wanted[key]) for key in wanted.keys() - self._fetches.keys()
            }
            return {key: self._fetches[key] for key in wanted}

    def _fetch(self, key: str, owner: Owner) -> bool:
        try:
            if self._objects.down or (content := self._objects.get(key)) is None:
                return False
            self._write(key, content, owner, timedelta())  # its document may have been deleted meanwhile
            if (damage := self.damage(key)) and damage.lasting:
                log.warning("In the object store, the %s. It is removed, to be rebuilt.", damage)
                self.remove([key])
                self._objects.delete([key])
        except StoreError as error:
            log.warning("%s", error)
        return self.has(key)

    def abandon(self, keys: Collection[str]) -> None:
        with self._shared.writing() as connection:
            let_go(connection, unused(connection, keys))
        self.sweep(keys)

    def sweep(self, awaiting: Collection[str] = ()) -> None:
        """Objects that cannot be removed now stay on the list, for a later sweep by any replica.

        A sweep locks its keys from before it finds them unused until their objects are gone. So a writer that has
        claimed a key and then waited for that lock sees for certain whether the object is still there.
        """
        now = time.monotonic()
        self._refused = {key: until for key, until in self._refused.items() if until > now}
        for keys in garbage_in_parts(self._shared):
            own, others = set(keys).intersection(awaiting), set(keys).difference(awaiting, self._refused)
            for some, wait in ((own, True), (others, False)):
                if some:
                    with self._shared.holding(some, wait=wait) as held:
                        self._sweep(held)

    def _sweep(self, keys: Collection[str]) -> None:
        with self._shared.lock():
            with self._shared.transaction() as connection:
                make_due(connection, free := unused(connection, keys))
                listed = set(connection.scalars(sa.select(garbage.c.key).where(garbage.c.key.in_(keys))))
            self._remove_with_damaged(free)
        if refused := self._objects.delete(free & listed):
            self._refused |= dict.fromkeys(refused, time.monotonic() + (0 if self._objects.down else _RETRY_SECONDS))
        with self._shared.writing() as connection:
            # One that was in use just now, and has been let go since, stays listed.
            done = listed - refused - unused(connection, listed - free)
            connection.execute(garbage.delete().where(garbage.c.key.in_(done)))

    def tidy(self) -> None:
        self.review()
        super().tidy()
        if self._objects.down:
            self._objects.check()

    def review(self) -> None:
        """Removes the copies that are due and that nothing uses, as after another replica's delete."""
        if (copies := self._copies) is None:
            return
        if not copies.check_in():
            with self._database.transaction() as connection:
                names = {name.removesuffix(ASIDE) for name, _ in ledger.coldest(connection)}
            copies.add(names, timedelta())
        if copies.due():
            with self._shared.lock():
                keys = copies.due()
                with self._shared.transaction() as connection:
                    free = unused(connection, keys)
                self._remove_with_damaged(free)
                copies.confirm(set(keys) - free)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._database.close()


def _owners(connection: sa.Connection, keys: Collection[str]) -> dict[str, Owner]:
    """Of those that something uses."""
    found = {}
    for some in in_parts(keys):
        for key, tenant in connection.execute(sa.select(learned.c.key, learned.c.owner).where(learned.c.key.in_(some))):
            found[key] = Owner(tenant, expendable=True)
        stored = sa.select(segments.c.key, documents.c.tenant).join(documents).where(segments.c.key.in_(some))
        found |= {key: Owner(place_of(tenant)) for key, tenant in connection.execute(stored.distinct())}
    return found
