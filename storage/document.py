"""A user's document. Its text is the source of truth, from which all KV can be rebuilt."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Document:
    text: str
    id: str | None = None
    title: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def body(self) -> str:
        """What a prompt holds: the title line if there is one, and the text."""
        return f"{self.title}\n{self.text}" if self.title else self.text
