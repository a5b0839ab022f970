"""Decides which runs of a request's texts are segments: documents, marked segments and pasted passages."""

import bisect
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from blender.method.needs import Rank
from blender.tokenizer.tokenizer import Encoding
from service.errors import RequestError
from service.prompts.cutting import Segment
from service.prompts.matching import Matcher, preamble_hash
from service.prompts.messages import Layout, Message, Piece, Run, covers, gaps, header_of, joined, runs_of
from storage.document import Document, Passage
from storage.outline import locate
from storage.subjects import label_of

Cut = Callable[[str | Document], Iterable[Segment]]

_MATCHED_SHARE = 0.9  # of a marked segment, for it to be served from other passages' KV
_INSTRUCTION_CHARACTERS = 1024


@dataclass(frozen=True)
class Finding:
    """How a request's segments are found, beyond its documents."""

    matcher: Matcher | None = None
    separator: str | list[int] | None = None
    max_marked: int = 256
    is_learned: Callable[[tuple[int, ...]], bool] = lambda _: False
    """Whether a segment with these tokens has been learned from prompts."""
    has_recalled_history: bool = False
    """Whether the server has supplied the earlier messages. It must not write them to the store a second time."""
    rank: Rank | None = None
    """Finds the look-alike segment that a question describes."""

    def check_marks(self, separators: int) -> None:
        if separators - 1 > self.max_marked:
            message = f"A query may mark {self.max_marked} segments at most (--max-query-documents)."
            raise RequestError(message, param="blend.separator", code="too_many_documents")


def lay_out(messages: Sequence[Message], finding: Finding, cut: Cut) -> list[Layout]:
    """One for each message."""
    contents = [message.content for message in messages]
    inline = [document.body for message in messages for document in message.documents if document.collection is None]
    found = finding.matcher.find([*contents, *inline]) if finding.matcher else [[] for _ in (*contents, *inline)]
    in_inline = dict(zip(inline, found[len(contents) :], strict=True))
    in_contents = [
        [piece for piece in pieces if message.role != "assistant" or not _is_quote(piece)]
        for message, pieces in zip(messages, found, strict=False)
    ]
    if isinstance(finding.separator, str):
        inner = _split(contents, in_contents, finding, finding.separator, cut)
    else:
        inner = [_unmarked(text, pieces) for text, pieces in zip(contents, in_contents, strict=True)]
    layouts = [_with_context(message, layout, in_inline, cut) for message, layout in zip(messages, inner, strict=True)]
    layouts = _without_preamble(messages, layouts)
    matcher = finding.matcher
    if matcher is None:
        return layouts

    @functools.cache
    def is_in_prompt(line: str) -> bool:
        return any(line in layout.text for layout in layouts)

    return [
        replace(layout, pieces=[matcher.confine(piece, is_in_prompt) for piece in layout.pieces]) for layout in layouts
    ]


def _unmarked(content: str, pieces: Sequence[Piece]) -> Layout:
    return Layout(content, pieces, plain=[(0, len(content))])


def _is_quote(piece: Piece) -> bool:
    """Whether it is only a part of its passage."""
    return piece.end - piece.start < _MATCHED_SHARE * len(piece.passage.text)


def _own_pieces(document: Document, start: int, source: Passage, cut: Cut) -> Iterator[Piece]:
    """The document's own segments, for a body that stands at `start`. Their passages take all else from `source`."""
    text, pages = document.body, document.page_starts_in_body
    for segment in cut(document):
        page = bisect.bisect_left(pages, segment.end) or None
        passage = replace(source, text=text[segment.start : segment.end], page=page)
        encoding = Encoding(list(segment.tokens), segment.ranges)
        yield Piece(start + segment.start, start + segment.end, passage, encoding=encoding)


def _document_pieces(document: Document, found: Sequence[Piece], cut: Cut) -> Iterable[Piece]:
    """An inline document borrows other passages' KV only if they hold all of it. An edited one gets its own."""
    body = document.body
    source = Passage("", document_id=document.id, collection=document.collection)
    if found and not any(body[start:end].strip() for start, end in gaps((0, len(body)), runs_of(found))):
        return [
            replace(piece, passage=replace(source, text=piece.passage.text, salt=piece.passage.salt)) for piece in found
        ]
    return _own_pieces(document, 0, source, cut)


def _labelled(document: Document, pieces: Sequence[Piece]) -> Iterator[Piece]:
    """The label is for the planner. The prompt has the title and headings where they stand, and an id not at all."""
    shown = replace(document, id=None) if document.source is None else document
    body = document.body
    texts = [body[piece.start : piece.end] for piece in pieces]
    for piece, text, place in zip(pieces, texts, locate(shown, texts), strict=True):
        passage = replace(piece.passage, label=label_of(place.subject, text), context=place.context)
        yield replace(piece, passage=passage)


def _with_context(message: Message, content: Layout, in_inline: Mapping[str, Sequence[Piece]], cut: Cut) -> Layout:
    """Puts the message's documents and retrieved passages before its content, as `Message.context` writes them."""
    pieces: list[Piece] = []
    at = 0
    for document in message.documents:
        found = in_inline[document.body] if document.collection is None else ()
        at += len(header_of(document))
        pieces += [piece.moved(at) for piece in _labelled(document, list(_document_pieces(document, found, cut)))]
        at += len(document.body) + 2
    for index, passage in enumerate(message.retrieved):
        at += len(message.label(index))
        pieces.append(Piece(at, at + len(passage.text), passage))
        at += len(passage.text) + 2
    context = message.context
    at = len(context)
    pieces += [piece.moved(at) for piece in content.pieces]
    plain = [(at + start, at + end) for start, end in content.plain]
    marked = [(at + start, at + end) for start, end in content.marked]
    return Layout(context + content.text, pieces, plain=plain, marked=[(0, at), *marked])


def _split(
    contents: Sequence[str], found: Sequence[Sequence[Piece]], finding: Finding, separator: str, cut: Cut
) -> list[Layout]:
    """All between the prompt's first and last separator is segments, and nothing else is."""
    marks = [
        [match.span() for match in re.finditer(re.escape(separator), text) if not covers(stored, match.span())]
        for text, stored in zip(contents, map(stored_runs, found), strict=True)
    ]
    total = sum(map(len, marks))
    finding.check_marks(total)
    if total == 0:
        return [_unmarked(content, pieces) for content, pieces in zip(contents, found, strict=True)]
    layouts = []
    passed = 0  # separators in earlier messages
    for content, pieces, separators in zip(contents, found, marks, strict=True):
        text = ""
        placed = []
        marked = []
        edges = [0, *(at for mark in separators for at in mark), len(content)]
        for number, (start, end) in enumerate(zip(edges[::2], edges[1::2], strict=True), passed):
            if 0 < number < total:
                placed += [piece.moved(len(text) - start) for piece in _marked(content, (start, end), pieces, cut)]
                marked.append((len(text), len(text) + end - start))
            text += content[start:end]
        passed += len(separators)
        layouts.append(Layout(text, placed, marked=marked))
    return layouts


def _marked(content: str, run: Run, found: Sequence[Piece], cut: Cut) -> list[Piece]:
    """The pieces of a run between two separators: the known passages if they are nearly all of it, or else its own."""
    start, end = run
    text = content[start:end]
    parts = (piece.within(start, end) for piece in found)
    matched = [part for part in parts if part.start < part.end]
    if matched and sum(piece.end - piece.start for piece in matched) >= _MATCHED_SHARE * len(text.strip()):
        return matched
    # Without its leading space, a segment has the same key however the caller pads the separator.
    return list(_own_pieces(Document(text.lstrip()), end - len(text.lstrip()), Passage(""), cut))


def _without_preamble(messages: Sequence[Message], layouts: Sequence[Layout]) -> list[Layout]:
    """Learned text that stands just where it was learned, such as a system prompt, is left to the exact prefix.

    In other messages that holds only for the start, where instructions stand. More is likely a repeated context.
    """
    texts = [layout.text for layout in layouts]
    for index, layout in enumerate(layouts):
        for number, piece in enumerate(layout.pieces):
            early = messages[index].role == "system" or piece.start < _INSTRUCTION_CHARACTERS
            opening = piece.passage.opening if early else None
            if not opening or opening != preamble_hash(texts[:index], layout.text[: piece.origin]):
                bare = [replace(earlier, pieces=()) for earlier in layouts[:index]]
                return [*bare, replace(layout, pieces=layout.pieces[number:]), *layouts[index + 1 :]]
    return [replace(layout, pieces=()) for layout in layouts]


def stored_runs(pieces: Sequence[Piece]) -> list[Run]:
    """Where stored documents' text stands. Learned text does not count, or learning would change a prompt's tokens."""
    return joined(runs_of(piece for piece in pieces if piece.passage.collection is not None))
