"""Puts computed segments where they last: on the disk, and in the remote tier if there is one."""

from dataclasses import dataclass

from storage.kv.disk_tier import DiskTier
from storage.kv.ledger import NOBODY, Owner
from storage.kv.remote_tier import RemoteTier
from storage.kv.segment import SegmentKV
from storage.kv.segment_file import serialize


@dataclass(frozen=True)
class SegmentWriter:
    """Its methods may wait for the store's lock, the disk and the network."""

    disk: DiskTier
    remote: RemoteTier | None = None
    owner: Owner = NOBODY

    def holds(self, key: str) -> bool:
        return self.remote.holds(key) if self.remote else self.disk.has(key)

    def reuse(self, key: str) -> bool:
        """Whether a sound copy exists, which is then stored as if it were new. A damaged one is set aside."""
        if not self.disk.has(key):
            return self.holds(key)
        if self.disk.damage(key):
            self.disk.set_aside(key)
            return False
        if not self.owner.expendable:
            self.disk.note_owner(key, self.owner)
        self._publish(key)
        return True

    def has_room(self, size: int) -> bool:
        return self.disk.has_room(size, self.owner)

    def write(self, key: str, segment: SegmentKV) -> None:
        """When this returns the segment is durable."""
        self.disk.write(key, serialize(key, segment), self.owner)
        self._publish(key)

    def _publish(self, key: str) -> None:
        if self.remote:
            self.remote.publish(key)
