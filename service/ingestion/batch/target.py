"""Where a batch puts its documents: a store on this machine, or a server."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from service.ingestion.estimate import Estimate
from storage.document import Document
from storage.errors import UserError

Advance = Callable[[int], None]
"""Takes the number of tokens that have just been computed."""


class RejectedError(UserError):
    """These documents cannot be taken together, or this one at all. Others may be."""


class Target(Protocol):
    def max_store_bytes(self) -> int | None:
        """Known after the first estimate."""

    def used_bytes(self) -> int | None:
        """By all tenants, where that can be seen."""

    def free_bytes(self) -> int | None:
        """On the store's disk, where that can be seen."""

    def estimate(self, documents: Sequence[Document]) -> list[Estimate]: ...

    def store(self, documents: Sequence[Document], advance: Advance) -> None:
        """Returns once they are durable. It may call `advance` on the way."""

    def sources(self) -> Iterator[tuple[str, str | None]]:
        """Each stored document's id and source."""

    def delete(self, name: str) -> None: ...
