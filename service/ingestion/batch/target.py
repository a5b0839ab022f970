"""Where a batch puts its documents: a store on this machine, or a server."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from service.ingestion.estimate import Estimate, Revision, Stored
from storage.document import Document
from storage.errors import UserError

Advance = Callable[[int], None]
"""Takes the number of tokens that have just been computed."""


class RejectedError(UserError):
    """These documents cannot be taken together, or this one at all. Others may be."""


class JobLostError(UserError):
    """A server's job was cancelled, or the server no longer knows it."""


@dataclass(frozen=True, slots=True)
class Held:
    """A stored document, and where it came from."""

    id: str
    origin: str | None
    source: str | None


class Target(Protocol):
    def estimate(self, documents: Sequence[Document]) -> list[Estimate]: ...

    def store(self, documents: Sequence[Document]) -> list[Stored]:
        """Returns once their texts are durable, and can be found by keyword."""

    def embed(self, meanwhile: Callable[[], object] = lambda: None) -> None:
        """Gives the stored passages their vectors, unless a server will. It calls `meanwhile` between its steps."""

    def room(self) -> int | None:
        """The bytes of KV that fit without evicting any, if there is a limit."""

    def tokens_per_second(self) -> float:
        """Of precompute."""

    def fill(self, documents: Sequence[Document], advance: Advance) -> None:
        """Computes the KV of stored documents, as far as there is room, and calls `advance` on the way.

        It writes no text, so a document that has since been changed or deleted stays so.
        """

    def held(self) -> Iterator[Held]: ...

    def revisions(self, ids: Sequence[str]) -> list[Revision]:
        """Of the documents that exist among `ids`."""

    def delete(self, held: Held) -> bool:
        """Only if it still has that origin. Returns whether it did."""
