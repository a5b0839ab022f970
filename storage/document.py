"""A user's document, and its segments' texts. Text is the source of truth, from which all KV can be rebuilt."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Document:
    text: str
    id: str | None = None
    title: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    collection: str | None = None
    """Set on one that comes from the catalog."""
    source: str | None = None
    """The file that it was read from, by which `precompute --prune` knows it."""

    @property
    def body(self) -> str:
        """What a prompt holds: the title line if there is one, and the text."""
        return f"{self.title}\n{self.text}" if self.title else self.text


@dataclass(frozen=True)
class Passage:
    """A segment's text. It has a collection if its document is in the catalog."""

    text: str
    document_id: str | None = None
    collection: str | None = None
    opening: str | None = None
    """For text that was learned where prompts began alike, a hash of all that stood before it."""
