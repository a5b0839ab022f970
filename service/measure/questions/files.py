"""Reads questions from a JSONL file, with their documents from its lines or from a store."""

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from service.ingestion.stores import open_store
from service.measure.questions.question import Question
from service.measure.settings import StoreSource
from service.prompts.messages import best_last
from service.search.embeddings import load_embeddings
from service.search.searcher import Search, Searcher
from storage.document import Document
from storage.errors import UserError

_Text = Annotated[str, Field(pattern=r"\S")]

log = logging.getLogger(__name__)


class _Row(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)


class _Document(_Row):
    text: _Text | None = None
    title: str | None = None
    id: Any = None

    @model_validator(mode="after")
    def _names_its_text(self) -> Self:
        if self.text is None and not isinstance(self.id, str | int):
            raise ValueError("it needs a text, or the id of a stored document")
        return self


def _as_list(answers: Any) -> Any:
    if answers is None:
        return []
    return answers if isinstance(answers, list) else [answers]


def _from_string(field: str) -> BeforeValidator:
    """Lets a string stand for an object that has it in this field."""
    return BeforeValidator(lambda value: {field: value} if isinstance(value, str) else value)


class _Asked(_Row):
    id: str | None = None
    kind: str | None = None
    answers: Annotated[
        list[_Text], BeforeValidator(_as_list), Field(validation_alias=AliasChoices("answers", "answer"))
    ] = []


class _Question(_Asked):
    question: _Text


class _Line(_Asked):
    question: _Text | None = None
    questions: Annotated[list[Annotated[_Question, _from_string("question")]], Field(min_length=1)] | None = None
    documents: Annotated[list[Annotated[_Document, _from_string("text")]], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _asks_one_way(self) -> Self:
        if (self.question is None) == (self.questions is None):
            raise ValueError("question or questions is needed, and only one of the two")
        return self

    def asked(self, name: str) -> list[_Question]:
        """Each has an id. `name` stands in for the line's own. A question without a kind takes the line's."""
        line_id = self.id or name
        if self.questions is None:
            return [_Question(id=line_id, question=self.question or "", answers=self.answers, kind=self.kind)]
        return [
            entry.model_copy(update={"id": entry.id or f"{line_id}#{number}", "kind": entry.kind or self.kind})
            for number, entry in enumerate(self.questions, 1)
        ]


def read_questions(
    path: Path, skip: int = 0, limit: int | None = None, source: StoreSource | None = None, kinds: Sequence[str] = ()
) -> list[Question]:
    """In the file's order. `skip` and `limit` count each line's first question, then each line's second, and so on.

    With `kinds` it takes only those, and counts each apart.
    """
    texts = [(number, line) for number, line in enumerate(_read_text(path).split("\n"), 1) if line.strip()]
    if limit and not kinds:
        texts = texts[: skip + limit]
    lines = {number: _parse(line, f"{path}, line {number}") for number, line in texts}
    asked = {number: line.asked(f"{path.name}#{number}") for number, line in lines.items()}
    wanted: Sequence[str | None] = kinds or (None,)
    places = []
    for kind in wanted:
        found = _in_turns(asked, kind)[skip:][:limit]
        if not found:
            which = "" if kind is None else f" of the kind {kind!r}"
            after = f" after the first {skip}" if skip else ""
            raise UserError(f"{path} has no questions{which}{after}.")
        places += found
    chosen = [(number, asked[number][index]) for number, index in sorted(places)]
    documents = {
        number: _documents(lines[number].documents or (), source, f"{path}, line {number}")
        for number in dict.fromkeys(number for number, _ in chosen)
    }
    questions = [
        Question(
            id=str(entry.id), text=entry.question, documents=documents[number], answers=entry.answers, kind=entry.kind
        )
        for number, entry in chosen
    ]
    bare = {at: f"{path}, line {number}" for at, (number, _) in enumerate(chosen) if not documents[number]}
    return _with_retrieval(questions, bare, source) if bare else questions


def _in_turns(asked: Mapping[int, Sequence[_Question]], kind: str | None) -> list[tuple[int, int]]:
    """The questions of a kind, or all of them: each one's line, and its index there."""
    turns = []
    for number, questions in asked.items():
        indices = [index for index, question in enumerate(questions) if kind in (None, question.kind)]
        turns += [(turn, number, index) for turn, index in enumerate(indices)]
    return [(number, index) for _, number, index in sorted(turns)]


def _parse(line: str, where: str) -> _Line:
    try:
        return _Line.model_validate_json(line)
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"]))
        cause = "is blank" if fault["type"] == "string_pattern_mismatch" else fault["msg"].removeprefix("Value error, ")
        if not field and fault["type"] != "value_error":
            field = "one JSON object is expected on each line"
        raise UserError(f"{': '.join(filter(None, (where, field, cause)))}.") from error


def _documents(entries: Sequence[_Document], source: StoreSource | None, where: str) -> list[Document]:
    stored: dict[str, Document] = {}
    ids = [str(entry.id) for entry in entries if entry.text is None]
    if ids:
        if source is None:
            raise UserError(f"{where}: the document {ids[0]!r} has no text. Give its text, or its store with --store.")
        with closing(open_store(source.folder, create=False)) as catalog:
            stored = catalog.get(source.tenant, source.collection, ids)
        absent = [name for name in ids if name not in stored]
        if absent:
            raise UserError(f"{where}: the collection {source.collection!r} has no document {absent[0]!r}.")
    return [
        stored[str(entry.id)] if entry.text is None else Document(entry.text, title=entry.title or None)
        for entry in entries
    ]


def _with_retrieval(asked: Sequence[Question], bare: Mapping[int, str], source: StoreSource | None) -> list[Question]:
    """Searches as a request's `retrieve` does. `bare` says where each question without documents stands in its file."""
    if source is None:
        raise UserError(f"{bare[min(bare)]}: documents are needed, or a store to retrieve them from with --store.")
    questions = list(asked)
    warnings: list[str] = []
    with closing(open_store(source.folder, create=False)) as catalog:
        if not catalog.has_collection(source.tenant, source.collection):
            raise UserError(f"The store in {source.folder} has no collection {source.collection!r}.")
        searcher = Searcher(catalog, load_embeddings(source.embedding_model, source.device, catalog))
        for at, where in bare.items():
            search = Search(source.tenant, [source.collection], [asked[at].content], top_k=source.top_k)
            passages = [result.passage for result in searcher.retrieve(search, warnings)]
            questions[at] = replace(asked[at], retrieved=best_last(passages), was_searched=True)
            if not questions[at].retrieved:
                warnings.append(f"{where}: nothing was retrieved, so nothing is blended for this question.")
    for warning in dict.fromkeys(warnings):
        log.warning("%s", warning)
    return questions


def _read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
        text = raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UserError(f"{path}, line {line}: the file is not UTF-8 or UTF-16. Save it as UTF-8.") from error
    return text.replace("\r", "\n") if "\n" not in text else text
