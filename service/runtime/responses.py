"""What clients of the Responses API may refer back to, in bounded memory."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from storage.catalog.deletions import Deletions, DocumentName
from storage.keys import Scope

_MOST_BYTES = 128 << 20
_ENTRY_BYTES = 512
_NAME_BYTES = 64


@dataclass(frozen=True)
class Ownership:
    """Whose a response is, and whose text it may hold. Its follow-ups inherit the salt, user and documents."""

    scope: Scope
    user_names: frozenset[str] = frozenset()
    documents: frozenset[DocumentName] = frozenset()
    deletions: int = 0
    """How many its tenant had had before it read any of the documents."""
    key: str = ""
    """The named key that made it. A tenant's other keys share their responses."""
    prefix_key: str | None = None
    """That of the first file of its prompt's start, should this be saved."""


@dataclass(frozen=True)
class StoredResponse:
    """A response, or an item of its output."""

    ownership: Ownership
    as_input: bytes
    """The JSON that a reference to it stands for."""
    whole: bytes = b""
    """The response as it was sent. An item has none."""
    item_ids: Sequence[str] = ()

    @property
    def size(self) -> int:
        ownership = self.ownership
        names = sum(len(collection) + len(name) + _NAME_BYTES for collection, name in ownership.documents)
        return len(self.as_input) + len(self.whole) + len(ownership.scope.salt) + names + _ENTRY_BYTES


def outdated(deletions: Deletions, tenant: str, stored: Mapping[str, StoredResponse]) -> list[str]:
    """The ids of those that may hold text which has been deleted or replaced. It reads the catalog."""
    number = deletions.number(tenant)
    older = {identity: one.ownership for identity, one in stored.items() if one.ownership.deletions != number}
    if not older:
        return []
    remains = deletions.remains(tenant, {name for one in older.values() for name in one.documents})
    return [identity for identity, one in older.items() if not remains.are_whole(one.documents, one.deletions)]


class RecentResponses:
    """Use it from one thread. When it is full, the tenant that has the most loses what it has least lately used."""

    def __init__(self, most_bytes: int = _MOST_BYTES) -> None:
        self._most_bytes = most_bytes
        self._sizes = Counter[str]()
        self._entries: defaultdict[str, OrderedDict[str, StoredResponse]] = defaultdict(OrderedDict)
        self._reviewed: dict[str, int] = {}
        """For each tenant, the most deletions that all its responses are known to have outlived."""

    def keep(self, identity: str, stored: StoredResponse) -> None:
        tenant, deletions = stored.ownership.scope.tenant, stored.ownership.deletions
        self._entries[tenant][identity] = stored
        self._sizes[tenant] += stored.size
        self._reviewed[tenant] = min(deletions, self._reviewed.get(tenant, deletions))
        while self._sizes.total() > self._most_bytes:
            largest, _ = self._sizes.most_common(1)[0]
            _, oldest = self._entries[largest].popitem(last=False)
            self._sizes[largest] -= oldest.size

    def recall(self, tenant: str, identities: Iterable[str]) -> dict[str, StoredResponse]:
        """Those that it still has. Some may be `outdated`."""
        entries = self._entries[tenant]
        found = {identity: entries[identity] for identity in identities if identity in entries}
        for identity in found:
            entries.move_to_end(identity)
        return found

    def drop(self, tenant: str, identities: Iterable[str]) -> None:
        entries = self._entries[tenant]
        for identity in identities:
            if identity in entries:
                self._sizes[tenant] -= entries.pop(identity).size

    def take_for_review(self, deletions: Deletions) -> dict[str, dict[str, StoredResponse]]:
        """The responses of each tenant that has had a deletion since the last call, or during one of its answers."""
        tenants = [tenant for tenant, number in self._reviewed.items() if number < deletions.known(tenant)]
        for tenant in tenants:
            self._reviewed[tenant] = deletions.known(tenant)
        return {tenant: dict(self._entries[tenant]) for tenant in tenants}
