"""What of a request's messages is the question, and what an answer may cite."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from service.citations.sentences import LONGEST, sentences_of
from service.citations.sources import Source
from service.prompts.messages import Message, Piece, Run, gaps
from storage.document import Document
from storage.search.retrieval import Hit

_QUESTION_MARKS = ("?", "\uff1f", "\u061f")
_AT_AN_END = 3  # sentences, among which a long message has its question


@dataclass(frozen=True)
class Pasted:
    """A part of a stored document that a message has."""

    piece: Piece
    document: Document

    def source(self) -> Source | None:
        """None if the document has changed since."""
        piece, document = self.piece, self.document
        at = document.body.find(piece.passage.text)
        if at < 0:
            return None
        start = max(0, at + piece.offset - document.text_start)
        end = min(at + len(piece.passage.text), at + piece.offset + piece.end - piece.start) - document.text_start
        return replace(Source.of_document(document), text=document.text[start : max(start, end)], start=start)


def question_of(messages: Sequence[Message]) -> str:
    content = next((message.content for message in reversed(messages) if message.role == "user"), "")
    if _has_documents(messages) and len(content) <= LONGEST:
        return content
    return " ".join(content[start:end] for start, end in _asking(content))


def sources_of(
    messages: Sequence[Message], hits: Sequence[Hit], find_pasted: Callable[[Sequence[str]], list[list[Pasted]]]
) -> list[Source]:
    """The documents, the hits and tools' results. Without documents, the context is in the messages' own text."""
    sources = [Source.of_document(document) for message in messages for document in message.documents]
    best_first = (passage for message in messages for passage in reversed(message.retrieved))
    sources += map(Source.of_hit, hits, best_first)
    roles = ("tool",) if _has_documents(messages) else ("tool", "system", "user")
    holders = [message for message in messages if message.role in roles]
    if holders:
        for message, pasted in zip(holders, find_pasted([one.content for one in holders]), strict=True):
            sources += _within(message, pasted)
    return sources


def with_blocks(blocks: Sequence[Source], sources: Sequence[Source], messages: Sequence[Message]) -> list[Source]:
    """Anthropic's blocks take the place of the messages' own text, and of the inline documents made of them."""
    worded = {tuple(block.text.split()) for block in blocks}
    inline = (one for message in messages for one in message.documents if one.collection is None)
    others = [Source.of_document(one) for one in inline if tuple(one.text.split()) not in worded]
    return [*blocks, *others, *(source for source in sources if source.collection is not None)]


def _has_documents(messages: Sequence[Message]) -> bool:
    return any(message.documents or message.retrieved for message in messages)


def _within(message: Message, pasted: Sequence[Pasted]) -> Iterator[Source]:
    content = message.content
    taken = _asking(content) if message.role == "user" else []
    for one in pasted:
        if source := one.source():
            taken.append((one.piece.start, one.piece.end))
            yield source
    for start, end in gaps((0, len(content)), sorted(taken)):
        yield Source(content[start:end], start=start)


def _asking(content: str) -> list[Run]:
    """The questions near either end, or else the last sentence."""
    runs = list(sentences_of(content, may_be_wrapped=False))
    outer = sorted({*runs[:_AT_AN_END], *runs[-_AT_AN_END:]})
    return [(start, end) for start, end in outer if content.endswith(_QUESTION_MARKS, start, end)] or runs[-1:]
