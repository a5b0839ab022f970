"""A user's document, and its segments' texts. Text is the source of truth, from which all KV can be rebuilt."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

MAX_LABEL, MAX_METADATA = 1 << 14, 1 << 18
"""Characters: of a title, a source or a salt, and of metadata as JSON."""

TABLES = (".csv", ".tsv", ".tab")
JSON_FILES = (".json", ".jsonl", ".ndjson")
WITH_ROWS = (*TABLES, *JSON_FILES)
"""The endings of files that may give many documents."""
_LONGEST_COLUMN, _LONGEST_COLUMNS = 256, 2048
_ROW_NUMBER = re.compile(r"(?i)\.(csv|tsv|tab)#\d+$")

Cuts = Sequence[Sequence[int]]
"""Each segment's start and end in a document's body."""


@dataclass(frozen=True)
class Document:
    text: str
    id: str | None = None
    title: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    collection: str | None = None
    """Set on one that comes from the catalog."""
    source: str | None = None
    """The file that it was read from, or whatever a client says. Its ending affects how the text is cut."""
    page_starts: tuple[int, ...] = ()
    """Where each page or slide starts in `text`."""
    cuts: Cuts = field(default=(), compare=False)
    """Those of a stored text that today's rules would cut elsewhere, so that it keeps its KV."""
    origin: str | None = field(default=None, compare=False)
    """Set on one that a file gives (`origins.py`). It is then refused if its id is stored with another origin."""
    replaces: str | None = field(default=None, compare=False)
    """Another origin in the same source, from which it may take the id over."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """From its `vars`, once they have been through JSON."""
        return replace(cls(**fields), page_starts=tuple(fields["page_starts"]))

    def digest(self) -> str:
        """Of all that a file or a client gives it."""
        parts = [self.id, self.title or None, self.metadata, self.page_starts, self.source, self.origin]
        digest = hashlib.sha256(json.dumps(parts, sort_keys=True).encode())
        digest.update(self.text.encode(errors="surrogatepass"))
        return digest.hexdigest()

    @property
    def text_start(self) -> int:
        """Within `body`."""
        return len(self.title) + 1 if self.title else 0

    @property
    def page_starts_in_body(self) -> list[int]:
        return [start and start + self.text_start for start in self.page_starts]

    @property
    def is_row(self) -> bool:
        """Whether it is one of a CSV or TSV file. The first releases kept no source."""
        if self.source is None:
            return bool(_ROW_NUMBER.search(self.id or ""))
        return self.source.lower().endswith(TABLES) and not (self.id or "").lower().endswith(TABLES)

    @property
    def columns(self) -> str | None:
        """For a table's row, its own id and its other cells, a line each. Without them its text says little."""
        if self.source is None or not self.is_row:
            return None
        cells = ({} if _ROW_NUMBER.search(self.id or "") else {"id": self.id}) | self.metadata
        lines = (
            f"{name}: {cell}" for name, cell in cells.items() if isinstance(cell, str | int | float) and cell != ""
        )
        return "\n".join(" ".join(line[:_LONGEST_COLUMN].split()) for line in lines)[:_LONGEST_COLUMNS] or None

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
    salt: str | None = None
    """For a document's that was found in a prompt, the salt that the document was stored with."""
    page: int | None = field(default=None, compare=False)
    context: str | None = field(default=None, compare=False)
    """Its table's header or its row's other cells, which stand before it in a prompt."""
    label: str | None = field(default=None, compare=False)
    """Its document's name and its headings, on one line. For one that was retrieved, that opens it in a prompt."""
    is_as_sent: bool = field(default=False, compare=False)
    """Whether it has a prompt's form of its document's text."""

    @property
    def is_stored(self) -> bool:
        """Whether it is one of a stored document's own segments."""
        return not self.is_as_sent and (self.collection is not None or self.salt is not None)
