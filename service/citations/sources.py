"""The texts that an answer may cite, and a citation of one."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from service.prompts.messages import Run, header_of
from storage.document import Document, Passage
from storage.search.retrieval import Hit


@dataclass(frozen=True, eq=False)
class Source:
    """`text` stands in its document's text from `start` on."""

    text: str
    collection: str | None = None
    document_id: str | None = None
    title: str | None = None
    start: int = 0
    label: str = ""
    """What else says what it is about: its headings, or its table's header."""
    page: int | None = None
    page_starts: Sequence[int] = ()
    """In its document's text, if it may have several pages."""

    @classmethod
    def of_document(cls, document: Document) -> Self:
        names = (document.collection, document.id, document.title)
        return cls(document.text, *names, label=header_of(document), page_starts=document.page_starts)

    @classmethod
    def of_hit(cls, hit: Hit, passage: Passage) -> Self:
        label = "\n".join(filter(None, [passage.label, hit.heading, hit.context]))
        return cls(hit.text, hit.collection, hit.document_id, hit.title, hit.start, label, hit.page)

    def page_at(self, at: int) -> int | None:
        return max(1, bisect.bisect_right(self.page_starts, self.start + at)) if self.page_starts else self.page


@dataclass(frozen=True)
class Quote:
    """The characters [start, end) of a source's text."""

    source: Source
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]


@dataclass(frozen=True)
class Citation:
    sentence: Run
    """In the answer."""
    quote: Quote | None

    def as_json(self) -> dict[str, Any]:
        place = {"answer_start": self.sentence[0], "answer_end": self.sentence[1]}
        if self.quote is None:
            return place | dict.fromkeys(("collection", "document_id", "title", "page", "text", "start", "end"))
        quote, source = self.quote, self.quote.source
        return place | {
            "collection": source.collection,
            "document_id": source.document_id,
            "title": source.title,
            "page": source.page_at(quote.start),
            "text": quote.text,
            "start": source.start + quote.start,
            "end": source.start + quote.end,
        }
