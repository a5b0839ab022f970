"""Turns messages, a raw text or token ids into a prompt, and finds the segments among its tokens."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from blender.method.needs import find_needs
from blender.method.precompute import SEGMENT_TOKENS
from blender.prompt import Prompt, Span
from blender.tokenizer.tokenizer import Encoding, Tokenizer
from service.errors import RequestError, TooLongError, no_token
from service.prompts.alignment import align, spell_out, tokens_in, tokens_touching
from service.prompts.cutting import Segment, cut, cut_at
from service.prompts.layout import Finding, lay_out, stored_runs
from service.prompts.messages import Layout, Message, Piece, Run, covers, gaps, joined
from service.prompts.numbering import line_numbers
from service.prompts.rendering import Rendered, encode, render
from service.prompts.turns import with_turns
from storage.document import Document, Passage
from storage.keys import Scope

_CHUNK = 1 << 16
_CHARACTERS_A_TOKEN = 32
_MERGED_TOKENS = 2  # so many of a passage's tokens may differ in any prompt
_QUESTION_CHARACTERS = 300
_QUESTION_MARK = re.compile(r"\?(?!\w)|[\uff1f\u061f]")
_DOCUMENTS_ONLY = Finding()


@dataclass(frozen=True)
class Origin:
    """Where a span came from. `ranges` has each of its tokens' characters within the piece's text."""

    piece: Piece
    ranges: list[Run]
    sent: tuple[int, ...] | None = None
    """Its tokens as a segment of its own, if escapes or spacing have changed enough of them to be worth learning."""


@dataclass(frozen=True)
class TokenizedPrompt:
    prompt: Prompt
    origins: list[Origin]
    """One for each of the prompt's spans."""
    layouts: list[Layout]
    recalled: int = 0
    """How many of its first tokens came from a stored response, and not from the client."""


def too_long(tokens: str, max_model_len: int, param: str = "messages") -> RequestError:
    return TooLongError(
        f"The prompt has {tokens} tokens, and the model's window of {max_model_len} must also hold the answer. "
        "Send fewer documents or shorter messages.",
        tokens,
        max_model_len - 1,
        param,
    )


class PromptBuilder:
    def __init__(self, tokenizer: Tokenizer, max_model_len: int, longest: int | None = None) -> None:
        """`longest` is the most tokens that the pool holds, which may be fewer than the model's window."""
        self._tokenizer = tokenizer
        self._max_model_len = max_model_len
        self._longest = longest or max_model_len
        self._segment_tokens = min(SEGMENT_TOKENS, max_model_len // 2)

    def cut(self, text: str | Document) -> Iterator[Segment]:
        """The segments' places are in a document's body."""
        whole = Document(text) if isinstance(text, str) else text
        if whole.cuts:
            return cut_at(whole.body, self._tokenizer, whole.cuts)
        return cut(whole.body, self._tokenizer, self._segment_tokens, whole.page_starts_in_body, source=whole.source)

    def encode(self, text: str) -> tuple[int, ...]:
        """A segment's tokens."""
        return tuple(self._tokenizer.encode(text).ids)

    def check_length(self, characters: int, param: str) -> None:
        """For before texts are read or joined. Tokens are far shorter than this in any text that is worth reading."""
        if characters > _CHARACTERS_A_TOKEN * self._max_model_len:
            raise too_long(f"over {self._max_model_len}", self._max_model_len, param)

    def far_over(self, texts: Sequence[str], limit: int) -> bool:
        """Whether huge texts have over `limit` tokens, found without tokenising them all. For others it is false."""
        if sum(map(len, texts)) <= 8 * limit:
            return False
        tokens = 0
        for text in texts:
            for at in range(0, len(text), _CHUNK):
                chunk = self._tokenizer.encode(text[at : at + _CHUNK])
                tokens += max(0, len(chunk.ids) - 16)  # cutting adds a few tokens
                if tokens > limit:
                    return True
        return False

    def chat(
        self,
        messages: Sequence[Message],
        scope: Scope,
        finding: Finding = _DOCUMENTS_ONLY,
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> TokenizedPrompt:
        self._refuse_huge(messages, [str(tools), str(variables)], "messages")
        layouts = lay_out(messages, finding, self.cut)
        rendered = render(self._tokenizer, messages, [layout.text for layout in layouts], tools, variables or {})
        encoding = encode(self._tokenizer, rendered)
        self._check_tokens(len(encoding.ids), "messages")
        # What stands before the last answer has been sent before, which does not make it a recurring passage.
        answered = _last_with_role(messages, "assistant")
        for index in range(answered + 1):
            if messages[index].role != "system" or finding.has_recalled_history:
                layouts[index] = replace(layouts[index], plain=())
        asking = _last_with_role(messages, "user")
        built = self._assemble(encoding, layouts, rendered.starts, asking, scope, finding)
        if finding.has_recalled_history:
            sent = min((at for index, at in rendered.starts.items() if index > answered), default=len(rendered.text))
            built = replace(built, recalled=tokens_in(encoding, 0, sent).stop)
        texts = {index: (at, at + len(layouts[index].text.rstrip())) for index, at in rendered.starts.items()}
        prompt = with_turns(built.prompt, messages, texts, encoding)
        prompt = replace(prompt, numbering=tokens_touching(encoding, line_numbers(rendered.text)))
        return self._with_needs(replace(built, prompt=prompt), finding)

    def raw(self, message: Message, scope: Scope, finding: Finding) -> TokenizedPrompt:
        """No chat template. Control tokens are read as such, except inside documents and marked segments."""
        self._refuse_huge([message], [], "prompt")
        (layout,) = lay_out([message], finding, self.cut)
        documents = joined([*layout.marked, *stored_runs(layout.pieces)])
        literals = [run for run in self._controls(layout.text) if covers(documents, run)]
        encoding = encode(self._tokenizer, Rendered(layout.text, starts={0: 0}, literals=literals))
        first = self._tokenizer.start_tokens
        if encoding.ids[: len(first)] != first:
            encoding = Encoding(first + encoding.ids, [(0, 0)] * len(first) + encoding.ranges)
        self._check_tokens(len(encoding.ids), "prompt")
        return self._assemble_raw(encoding, layout, scope, finding)

    def token_ids(self, ids: list[int], scope: Scope, finding: Finding) -> TokenizedPrompt:
        """The ids are run as they are, less the separators."""
        parts = _split_ids(ids, finding.separator, finding) if isinstance(finding.separator, list) else [ids]
        ids = [token for part in parts for token in part]
        self._check_tokens(len(ids), "prompt")
        unknown = [token for token in ids if not 0 <= token < self._tokenizer.size]
        if unknown:
            raise no_token(unknown[0], "prompt")
        text, encoding = spell_out(self._tokenizer, ids)
        if len(parts) == 1:
            (layout,) = lay_out([Message("user", text)], finding, self.cut)
            return self._assemble_raw(encoding, layout, scope, finding)
        located = self._locate_parts(parts, text, encoding)
        built = _built(encoding, located, [Layout(text, pieces=())], lead=range(len(parts[0])), scope=scope)
        return self._with_needs(built, finding)

    def _locate_parts(self, parts: Sequence[list[int]], text: str, encoding: Encoding) -> list[tuple[Span, Origin]]:
        """Each part between two separators is a segment, or several if it is long."""
        located = []
        last_token = len(encoding.ids) - 1  # it is always computed
        part_start = len(parts[0])
        for part in parts[1:-1]:
            for offset in range(0, len(part), self._segment_tokens):
                segment = tuple(part[offset : offset + self._segment_tokens])
                first = part_start + offset
                positions = range(first, min(first + len(segment), last_token))
                if not positions:
                    continue
                start = encoding.ranges[positions[0]][0]
                end = encoding.ranges[positions[-1]][1]
                span = Span(segment, positions, matched=positions, indices=range(len(positions)))
                piece = Piece(start, end, Passage(text[start:end]))
                located.append((span, _origin(piece, span, encoding)))
            part_start += len(part)
        return located

    def _with_needs(self, built: TokenizedPrompt, finding: Finding) -> TokenizedPrompt:
        needs = find_needs(built.prompt, self._tokenizer.decode, finding.rank)
        return replace(built, prompt=replace(built.prompt, needs=needs))

    def _controls(self, text: str) -> list[Run]:
        return [found.span() for found in self._tokenizer.control_pattern.finditer(text)]

    def _assemble_raw(self, encoding: Encoding, layout: Layout, scope: Scope, finding: Finding) -> TokenizedPrompt:
        """Control tokens are not learned: a passage spells them as text, so it would not match the prompt's tokens."""
        controls = self._controls(layout.text)
        layout = replace(layout, plain=[gap for run in layout.plain for gap in gaps(run, controls)])
        built = self._assemble(encoding, [layout], starts={0: 0}, asking=0, scope=scope, finding=finding)
        return self._with_needs(built, finding)

    def _refuse_huge(self, messages: Sequence[Message], others: Sequence[str], param: str) -> None:
        """Before any of it is matched, rendered or tokenised whole."""
        texts: list[str] = []
        for message in messages:
            for document in message.documents:
                texts += [document.title or "", document.text]
            texts += [message.content, str(message.extras)]
        texts += others
        self.check_length(sum(map(len, texts)), param)
        if self.far_over(texts, self._max_model_len):
            raise too_long(f"over {self._max_model_len}", self._max_model_len, param)

    def _check_tokens(self, tokens: int, param: str) -> None:
        if tokens >= self._max_model_len:
            raise too_long(str(tokens), self._max_model_len, param)
        if tokens >= self._longest:
            message = f"The prompt has {tokens} tokens, and the pool holds {self._longest} (--kv-pool-size)."
            raise TooLongError(message, str(tokens), self._longest - 1, param)
        if tokens == 0:
            raise RequestError("The prompt is empty.", param=param)

    def _assemble(
        self,
        encoding: Encoding,
        layouts: list[Layout],
        starts: Mapping[int, int],
        asking: int,
        scope: Scope,
        finding: Finding,
    ) -> TokenizedPrompt:
        """`starts` says where each layout's text is in the prompt, and `asking` which of them has the question."""
        located: list[tuple[Span, Origin]] = []
        taken_until = 0
        for index, start in starts.items():
            for piece in layouts[index].pieces:
                found = self._locate(piece.moved(start), encoding, finding)
                if found is None:
                    continue
                span, _ = found
                if span.positions.start >= taken_until:
                    located.append(found)
                    taken_until = span.positions.stop
        lead = range(0)
        if located and asking in starts:
            start, end = (starts[asking] + at for at in _early_question(layouts[asking]))
            _, last_origin = located[-1]
            if end <= last_origin.piece.start:
                lead = tokens_in(encoding, start, end)
        return _built(encoding, located, layouts, lead, scope)

    def _locate(self, piece: Piece, encoding: Encoding, finding: Finding) -> tuple[Span, Origin] | None:
        """A passage that was sent in another form takes that form's KV, once it has been learned."""
        span = align(piece, piece.encoding or self._tokenizer.encode(piece.passage.text), encoding)
        to_learn = None
        if span and piece.sent and len(span.positions) - len(span.matched) > _MERGED_TOKENS:
            as_sent = self._tokenizer.encode(piece.sent)
            tokens = tuple(as_sent.ids)
            if finding.is_learned(tokens):
                piece = piece.as_sent()
                span = align(piece, as_sent, encoding)
            else:
                to_learn = tokens
        if span is None:
            return None
        return span, _origin(piece, span, encoding, to_learn)


def _last_with_role(messages: Sequence[Message], role: str) -> int:
    """Its index, or -1."""
    return max((index for index, message in enumerate(messages) if message.role == role), default=-1)


def _early_question(layout: Layout) -> Run:
    """Where the question may be, if not behind the last segment: in a short gap that asks, or at the start.

    The labels among the request's documents are no part of it.
    """
    before = (0, layout.pieces[0].start if layout.pieces else len(layout.text))
    between = [(one.end, other.start) for one, other in pairwise(layout.pieces)]
    short = ((start, end) for start, end in between if end - start <= _QUESTION_CHARACTERS)
    asking = [run for run in short if _QUESTION_MARK.search(layout.text, *run)]
    context = layout.marked[:1]
    for run in (*asking, before):
        if not covers(context, run):
            return run
    return 0, 0


def _origin(piece: Piece, span: Span, encoding: Encoding, sent: tuple[int, ...] | None = None) -> Origin:
    ranges = encoding.ranges[span.positions.start : span.positions.stop]
    return Origin(piece, [(start - piece.start, end - piece.start) for start, end in ranges], sent)


def _built(
    encoding: Encoding, located: Sequence[tuple[Span, Origin]], layouts: list[Layout], lead: range, scope: Scope
) -> TokenizedPrompt:
    spans = []
    origins = []
    for span, origin in located:
        passage = origin.piece.passage
        spans.append(replace(span, is_stored=passage.is_stored, label=passage.label or ""))
        origins.append(origin)
    prefix = spans[0].positions.start if spans else len(encoding.ids) - 1
    prompt = Prompt(tokens=tuple(encoding.ids), spans=tuple(spans), prefix=prefix, scope=scope, lead=lead)
    return TokenizedPrompt(prompt, origins, layouts)


def _split_ids(ids: list[int], separator: list[int], finding: Finding) -> list[list[int]]:
    parts = []
    start = at = 0
    while at < len(ids):
        if ids[at] == separator[0] and ids[at : at + len(separator)] == separator:
            parts.append(ids[start:at])
            finding.check_marks(len(parts))
            at += len(separator)
            start = at
        else:
            at += 1
    return [*parts, ids[start:]]
