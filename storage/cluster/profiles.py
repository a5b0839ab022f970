"""A cluster's tuned profiles, in its object store."""

from collections.abc import Iterator
from contextlib import contextmanager

from storage.catalog.profiles import Profiles
from storage.cluster.objects import Objects
from storage.cluster.postgres import PostgresDatabase

_ENDING = ".profile.json"


class SharedProfiles(Profiles):
    def __init__(self, database: PostgresDatabase, objects: Objects) -> None:
        self._database, self._objects = database, objects

    def get(self, fingerprint: str) -> bytes | None:
        return self._objects.get(fingerprint, _ENDING)

    def put(self, fingerprint: str, content: bytes) -> None:
        self._objects.put(fingerprint, content, _ENDING)

    @contextmanager
    def claim(self, fingerprint: str) -> Iterator[bool]:
        with self._database.holding([f"{fingerprint}{_ENDING}"], wait=False) as held:
            yield bool(held)
