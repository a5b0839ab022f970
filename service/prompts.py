"""Turns messages and their documents into a prompt's tokens, and finds the segments among them."""

import bisect
import difflib
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import jinja2

from blender.model.tokenizer import Encoding, Tokenizer
from blender.prompt import Prompt, Span
from service.cutting import Segment, cut
from service.errors import RequestError
from storage.document import Document
from storage.segment import Scope

_SEGMENT_TOKENS = 512
_CHUNK = 1 << 16


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    documents: Sequence[Document] = ()

    @property
    def text(self) -> str:
        return "".join(f"{document.body}\n\n" for document in self.documents) + self.content


@dataclass(frozen=True)
class Origin:
    """Where a span came from. `ranges` has each of its tokens' characters within `text`."""

    document_id: str | None
    text: str
    ranges: list[tuple[int, int]]


@dataclass(frozen=True)
class Rendered:
    text: str
    starts: dict[int, int]
    """Per message that the template kept, where its text starts."""
    literals: list[tuple[int, int]]
    """Where the user's text spells a control token."""


def too_long(tokens: str, window: int) -> RequestError:
    return RequestError(
        f"The prompt has {tokens} tokens, and the model's window of {window} must also hold the answer. "
        "Send fewer documents or shorter messages.",
        param="messages",
        code="context_length_exceeded",
    )


class PromptBuilder:
    def __init__(self, tokenizer: Tokenizer, window: int) -> None:
        self._tokenizer, self._window = tokenizer, window

    def cut(self, document: Document) -> list[Segment]:
        return cut(document.body, self._tokenizer, min(_SEGMENT_TOKENS, self._window // 2))

    def far_over(self, texts: Sequence[str], limit: int) -> bool:
        """Whether huge texts have over `limit` tokens, found without tokenising them all. For others it is false."""
        if sum(map(len, texts)) > 8 * limit:
            for chunk in (text[at : at + _CHUNK] for text in texts for at in range(0, len(text), _CHUNK)):
                limit -= max(0, len(self._tokenizer.encode(chunk).ids) - 16)  # cutting adds a few tokens
                if limit < 0:
                    return True
        return False

    def build(self, messages: Sequence[Message], scope: Scope) -> tuple[Prompt, list[Origin]]:
        """The prompt, and an origin for each of its spans."""
        texts = [text for m in messages for text in (m.content, *(document.body for document in m.documents))]
        if self.far_over(texts, self._window):
            raise too_long(f"over {self._window}", self._window)
        rendered = self._render(messages)
        encoding = self._encode(rendered)
        if len(encoding.ids) >= self._window:
            raise too_long(str(len(encoding.ids)), self._window)

        spans, origins = [], []
        for index, start in rendered.starts.items():
            for document in messages[index].documents:
                for segment in self.cut(document):
                    if span := _locate(segment, start + segment.start, encoding):
                        shift = start + segment.start
                        ranges = [(a - shift, b - shift) for a, b in (encoding.ranges[p] for p in span.positions)]
                        spans.append(span)
                        origins.append(Origin(document.id, document.body[segment.start : segment.end], ranges))
                start += len(document.body) + 2
        if spans:
            prefix = spans[0].positions.start
        else:  # the turns before the first user message
            users = (start for index, start in rendered.starts.items() if messages[index].role == "user")
            prefix = bisect.bisect_right(encoding.ranges, next(users, 0), key=lambda found: found[1])
        prefix = min(prefix, len(encoding.ids) - 1)
        return Prompt(tuple(encoding.ids), tuple(spans), prefix, scope), origins

    def _render(self, messages: Sequence[Message]) -> Rendered:
        """Follows users' text through the template, with marks that nobody can guess and that are then taken out."""
        secret = secrets.token_hex(12)
        marked, indents = [], []
        for index, message in enumerate(messages):
            text = self._tokenizer.control_pattern.sub(lambda found: f"{secret}C{found[0]}", message.text)
            indent = len(text) - len(text.lstrip())  # templates may trim, so the mark goes after the white space
            mark = f"{secret}M{index};" if text.strip() else ""
            marked.append({"role": message.role, "content": text[:indent] + mark + text[indent:]})
            indents.append(indent)
        try:
            pieces = re.split(rf"{secret}(C|M\d+;)", self._tokenizer.render(marked))
        except jinja2.TemplateError as error:
            raise RequestError(
                f"The model's chat template refuses these messages: {error}", param="messages"
            ) from error

        text, at = "".join(pieces[::2]), len(pieces[0])
        starts, literals = {}, []
        for mark, following in zip(pieces[1::2], pieces[2::2], strict=True):
            if mark != "C":
                starts[int(mark[1:-1])] = at - indents[int(mark[1:-1])]
            elif found := self._tokenizer.control_pattern.match(text, at):
                literals.append(found.span())
            at += len(following)
        return Rendered(text, starts, literals)

    def _encode(self, rendered: Rendered) -> Encoding:
        whole = self._tokenizer.encode(rendered.text, controls=True)
        if not rendered.literals:
            return whole
        ids, ranges = [], []
        literals = iter(rendered.literals)
        literal = next(literals, None)
        for token, (start, end) in zip(whole.ids, whole.ranges, strict=True):
            if literal and end > literal[0]:
                spelled = self._tokenizer.encode(rendered.text[start:end])
                ids += spelled.ids
                ranges += [(start + a, start + b) for a, b in spelled.ranges]
                literal = next(literals, None) if end >= literal[1] else literal
            else:
                ids.append(token)
                ranges.append((start, end))
        return Encoding(ids, ranges)


def _locate(segment: Segment, start: int, prompt: Encoding) -> Span | None:
    """The prompt's tokens that lie wholly in a segment that starts at character `start`."""
    first = bisect.bisect_left(prompt.ranges, start, key=lambda found: found[0])
    last = bisect.bisect_right(prompt.ranges, start + segment.end - segment.start, key=lambda found: found[1])
    positions = range(first, min(last, len(prompt.ids) - 1))
    if not positions:
        return None
    in_place = tuple(prompt.ids[positions.start : positions.stop])
    if in_place == segment.tokens:
        return Span(segment.tokens, positions, positions)
    match = difflib.SequenceMatcher(None, in_place, segment.tokens, autojunk=False).find_longest_match()
    return Span(segment.tokens, positions, positions[match.a : match.a + match.size], match.b)
