"""What clients of the Responses API may refer back to, in bounded memory."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable

_MOST_BYTES = 128 << 20
_ENTRY_BYTES = 256


class RecentResponses:
    """Use it from one thread. When it is full, the tenant that has the most loses what it has least lately used."""

    def __init__(self, most_bytes: int = _MOST_BYTES) -> None:
        self._most_bytes, self._sizes = most_bytes, Counter[str]()
        self._entries: defaultdict[str, OrderedDict[str, bytes]] = defaultdict(OrderedDict)

    def keep(self, tenant: str, identity: str, content: bytes) -> None:
        self._entries[tenant][identity] = content
        self._sizes[tenant] += len(content) + _ENTRY_BYTES
        while self._sizes.total() > self._most_bytes:
            ((largest, _),) = self._sizes.most_common(1)
            self._sizes[largest] -= len(self._entries[largest].popitem(last=False)[1]) + _ENTRY_BYTES

    def recall(self, tenant: str, identities: Iterable[str]) -> dict[str, bytes]:
        """Those that it still has."""
        own = self._entries[tenant]
        found = {identity: own[identity] for identity in identities if identity in own}
        for identity in found:
            own.move_to_end(identity)
        return found
