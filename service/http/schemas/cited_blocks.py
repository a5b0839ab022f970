"""Anthropic's `document` and `search_result` blocks as sources, and its forms of a citation."""

import bisect
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

from service.citations.sources import Quote, Source
from service.http.schemas.fields import Json, list_at

_BETWEEN = "\n\n"


@dataclass(frozen=True)
class _Block:
    fields: Json
    index: int
    """Among the request's blocks of its type."""
    parts: list[str] | None
    """The texts of its own blocks. Plain text has none."""


class CitedBlocks:
    """Made of a request's blocks, once they have been checked. Those in tools' results count too."""

    def __init__(self, blocks: Iterable[Json]) -> None:
        self.sources: list[Source] = []
        self._enabled: dict[Source, _Block] = {}
        counts = Counter[str]()
        for outer in blocks:
            inner = list_at(outer, "content") if outer.get("type") == "tool_result" else [outer]
            for block in inner:
                if block["type"] in ("document", "search_result"):
                    self._add(block, counts[block["type"]])
                    counts[block["type"]] += 1

    def __bool__(self) -> bool:
        return bool(self._enabled)

    def _add(self, block: Json, index: int) -> None:
        parts: list[str] | None
        match block:
            case {"type": "search_result", "content": content} | {"source": {"type": "content", "content": content}}:
                listed = content if isinstance(content, list) else [content]
                parts = [part if isinstance(part, str) else str(part.get("text", "")) for part in listed]
                text = _BETWEEN.join(parts)
            case {"source": {"type": "text", "data": str(text)}}:
                parts = None
            case _:
                return
        self.sources.append(Source(text, title=_string(block, "title"), label=_string(block, "context") or ""))
        match block:
            case {"citations": {"enabled": True}}:
                self._enabled[self.sources[-1]] = _Block(block, index, parts)

    def citation(self, quote: Quote | None) -> Json | None:
        """None unless it is of a block that asked for citations."""
        if quote is None or quote.source not in self._enabled:
            return None
        block = self._enabled[quote.source]
        title = quote.source.title
        document = {"document_index": block.index, "document_title": title}
        if block.parts is None:
            place = {"start_char_index": quote.start, "end_char_index": quote.end}
            return {"type": "char_location", "cited_text": quote.text, **document, **place}
        ends = list(accumulate(len(part) + len(_BETWEEN) for part in block.parts))
        number = bisect.bisect_right(ends, quote.start)
        cited = {"cited_text": block.parts[number], "start_block_index": number, "end_block_index": number + 1}
        if block.fields["type"] == "document":
            return {"type": "content_block_location", **cited, **document}
        result = {"search_result_index": block.index, "source": _string(block.fields, "source") or "", "title": title}
        return {"type": "search_result_location", **cited, **result}


def _string(block: Json, name: str) -> str | None:
    value = block.get(name)
    return value if isinstance(value, str) else None
