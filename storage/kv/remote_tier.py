"""The tier below the disk, which a cluster has: an object store, of which each replica's disk is a cache."""

from collections.abc import Collection
from concurrent.futures import Future
from typing import Protocol


class RemoteTier(Protocol):
    """Its methods may wait for the network."""

    def holds(self, key: str) -> bool: ...

    def publish(self, key: str) -> None:
        """Uploads a file from the disk, unless the tier has it."""

    def offer(self, key: str) -> None:
        """The same for a file that nobody waits for, as far as it can be done now."""

    def fetch(self, keys: Collection[str]) -> dict[str, Future[bool]]:
        """Starts to download those that the disk lacks. Each future says whether its file has come."""

    def review(self) -> None:
        """Removes the disk's copies of what has left the tier."""
