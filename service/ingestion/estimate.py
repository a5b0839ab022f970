"""What storing a document would take, and what it has taken."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Estimate:
    id: str
    tokens: int
    segments: int
    bytes: int
    missing_tokens: int
    """Those in segments that have no KV on disk."""
    missing_bytes: int
    new_tokens: int
    """Those of them that have never had any."""
    unchanged: bool
    """Whether it is stored with this text, title and metadata, with or without its KV."""


@dataclass(frozen=True)
class Stored:
    id: str
    tokens: int
    segments: int
    kv_tokens: int
    bytes: int


@dataclass(frozen=True, slots=True)
class Revision:
    """A stored document, for a sync to tell whether it is as an earlier one left it."""

    id: str
    digest: str
    """As `Document.digest`."""
    segments_digest: str
    """It changes with the model, the salt and the segments that the document has for them."""
    characters: int
    tokens: int
    bytes: int
    new_tokens: int
    """Those that have never had KV."""
    new_bytes: int


@dataclass(frozen=True)
class Ingested:
    documents: list[Stored]
    removed: int
    """The rows that its tables no longer have."""
