"""Questions with their documents: from a JSONL file, or the built-in sample."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from blender.prompt import Prompt
from service.errors import RequestError
from service.prompts.builder import PromptBuilder
from service.prompts.messages import Message
from storage.document import Document
from storage.errors import UserError
from storage.keys import Scope

SYSTEM = "Answer the question from the documents. Reply with the answer only, in a few words."


@dataclass(frozen=True)
class Question:
    id: str
    text: str
    documents: Sequence[Document]
    answers: Sequence[str] = ()
    needs_all: bool = False
    """Whether a right answer has all of `answers`, not just one."""

    def messages(self, system: str = SYSTEM) -> list[Message]:
        user = Message("user", f"Question: {self.text}", self.documents)
        return [Message("system", system), user] if system else [user]

    def prompt(self, builder: PromptBuilder, system: str = SYSTEM) -> Prompt:
        try:
            return builder.chat(self.messages(system), Scope()).prompt
        except RequestError as error:
            raise UserError(f"Question {self.id}: {error}") from error


_Text = Annotated[str, Field(pattern=r"\S")]


class _Row(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)


class _Passage(_Row):
    text: _Text
    title: str | None = None


def _as_list(answers: Any) -> Any:
    return answers if isinstance(answers, list) else [] if answers is None else [answers]


class _Line(_Row):
    id: str | None = None
    question: _Text
    documents: Annotated[
        list[Annotated[_Passage, BeforeValidator(lambda text: {"text": text} if isinstance(text, str) else text)]],
        Field(min_length=1),
    ]
    answers: Annotated[
        list[_Text], BeforeValidator(_as_list), Field(validation_alias=AliasChoices("answers", "answer"))
    ] = []


def read_questions(path: Path, skip: int = 0, limit: int | None = None) -> list[Question]:
    lines = [(number, line) for number, line in enumerate(_read_text(path).split("\n"), 1) if line.strip()]
    questions = []
    for number, line in lines[skip:][:limit]:
        try:
            row = _Line.model_validate_json(line)
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(map(str, fault["loc"])) or "one JSON object is expected on each line"
            cause = "is blank" if fault["type"] == "string_pattern_mismatch" else fault["msg"]
            raise UserError(f"{path}, line {number}: {where}: {cause}.") from error
        documents = [Document(passage.text, title=passage.title or None) for passage in row.documents]
        questions.append(Question(row.id or f"{path.name}#{number}", row.question, documents, row.answers))
    if not questions:
        raise UserError(f"{path} has no questions{f' after the first {skip}' if skip else ''}.")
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


def sample_documents() -> list[Document]:
    """A handbook of a ferry company that does not exist, so a model can answer only from the text."""
    return [Document(entry["text"], entry["id"], entry["title"]) for entry in _sample()]


def sample_questions(documents_each: int) -> list[Question]:
    """Each has its own document among random others."""
    documents, chance, questions = sample_documents(), random.Random(documents_each), []
    for document, entry in zip(documents, _sample(), strict=True):
        for number, asked in enumerate(entry["questions"]):
            given = [document, *chance.sample([d for d in documents if d is not document], documents_each - 1)]
            chance.shuffle(given)
            questions.append(Question(f"{document.id}#{number}", asked["question"], given, [asked["answer"]]))
    return questions


def _sample() -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = json.loads(resources.files(__package__).joinpath("sample.json").read_bytes())
    return entries
