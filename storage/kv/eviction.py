"""Chooses the files to evict so that another fits under the tenant's cap and the store's, and on the disk."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import sqlalchemy as sa

from storage.db.settings import read_settings
from storage.kv import ledger
from storage.kv.ledger import NOBODY, Owner


@dataclass
class Eviction:
    """A plan, which each method adds to. It changes nothing."""

    connection: sa.Connection
    is_spared: Callable[[str], bool]
    owner: Owner = NOBODY
    """Of what is to be written."""
    victims: dict[str, int] = field(default_factory=dict)
    obstacle: str | None = None
    """The limit that the victims are not enough to meet, if there is one."""

    def under_caps(self, growth: int) -> None:
        settings = read_settings(self.connection)
        if (cap := settings.max_tenant_size) is not None and self.owner.tenant is not None:
            excess = ledger.bytes_used(self.connection, self.owner.tenant) + growth - cap
            self._free(excess, self.owner, f"a tenant's {cap:,} (--max-tenant-size)")
        if (cap := settings.max_size) is not None:
            excess = ledger.bytes_used(self.connection) + growth - cap
            self._free(excess, replace(self.owner, tenant=None), f"the store's {cap:,} (--max-store-size)")

    def on_disk(self, lacking: int) -> None:
        self._free(lacking, replace(self.owner, tenant=None), "the free space of the store's disk")

    def _free(self, excess: int, among: Owner, limit: str) -> None:
        excess -= sum(self.victims.values())
        for name, size in ledger.coldest(self.connection, among) if excess > 0 else ():
            if name not in self.victims and not self.is_spared(name):
                self.victims[name] = size
                if (excess := excess - size) <= 0:
                    break
        if excess > 0:
            self.obstacle = self.obstacle or limit
