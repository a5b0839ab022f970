"""Where a batch puts its documents: a store on this machine, or a server."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from service.ingestion.estimate import Estimate, Stored
from storage.document import Document
from storage.errors import UserError

Advance = Callable[[int], None]
"""Takes the number of tokens that have just been computed."""


class RejectedError(UserError):
    """These documents cannot be taken together, or this one at all. Others may be."""


class Target(Protocol):
    def estimate(self, documents: Sequence[Document]) -> list[Estimate]: ...

    def store(self, documents: Sequence[Document]) -> list[Stored]:
        """Returns once their texts are durable, and can be found by keyword."""

    def embed(self) -> None:
        """Gives the stored passages their vectors, unless a server will."""

    def room(self) -> int | None:
        """The bytes of KV that fit without evicting any, if there is a limit."""

    def tokens_per_second(self) -> float:
        """Of precompute."""

    def fill(self, documents: Sequence[Document], advance: Advance) -> None:
        """Computes the KV of stored documents, as far as there is room. It may call `advance` on the way."""

    def sources(self) -> Iterator[tuple[str, str | None]]:
        """Each stored document's id and source."""

    def delete(self, name: str) -> None: ...
