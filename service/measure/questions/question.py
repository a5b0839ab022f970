"""A question with its documents, and the built-in ones."""

import bisect
import itertools
import json
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

from blender.method.needs import Rank
from blender.prompt import Prompt
from service.errors import RequestError
from service.measure import metrics
from service.prompts.builder import PromptBuilder
from service.prompts.layout import Finding
from service.prompts.messages import Message
from storage.document import Document, Passage
from storage.errors import UserError
from storage.keys import Scope

SYSTEM = "Answer the question from the documents. Reply with the answer only, in a few words."
_OPEN_ENDED_SYSTEM = "You are a helpful assistant. Use the documents that you are given."


@dataclass(frozen=True)
class Question:
    id: str
    text: str
    documents: Sequence[Document]
    answers: Sequence[str] = ()
    needs_all: bool = False
    """Whether a right answer has all of `answers`, not just one."""
    retrieved: Sequence[Passage] = ()
    open_ended: bool = False
    """Whether the text is a request, such as for a summary, that no short answer meets."""
    follow_up: Sequence[Message] = ()
    """For a second turn: the answer to the text, and what the user says next."""
    answer_start: str = ""
    """Words that a right answer could begin with, up to its label."""
    kind: str | None = None
    """Questions of one kind are also reported apart."""
    was_searched: bool = False
    """Whether `retrieved` is what a search of a store gave, which may be nothing."""

    def messages(self, system: str | None = None) -> list[Message]:
        """An empty system prompt leaves it to the chat template."""
        if system is None:
            system = _OPEN_ENDED_SYSTEM if self.open_ended else SYSTEM
        user = Message("user", self.content, self.documents, self.retrieved)
        opening = [Message("system", system)] if system else []
        return [*opening, user, *self.follow_up]

    @property
    def content(self) -> str:
        return self.text if self.open_ended else f"Question: {self.text}"

    def containment(self, answer: str) -> float:
        found = [metrics.contains(answer, label) for label in self.answers]
        return statistics.mean(found) if self.needs_all else any(found)

    def is_met_by(self, answer: str) -> bool:
        return self.containment(answer) == 1

    @property
    def retrieval_found_label(self) -> bool | None:
        """None unless it has labels and its passages were searched for."""
        if not (self.was_searched and self.answers):
            return None
        return any(self.is_met_by(f"{passage.context or ''}\n{passage.text}") for passage in self.retrieved)

    def f1(self, answer: str) -> float:
        labels = [" ".join(self.answers)] if self.needs_all else self.answers
        return max(metrics.f1(answer, label) for label in labels)

    def prompt(self, builder: PromptBuilder, system: str | None = None, rank: Rank | None = None) -> Prompt:
        try:
            return builder.chat(self.messages(system), Scope(), Finding(rank=rank)).prompt
        except RequestError as error:
            raise UserError(f"Question {self.id}: {error}") from error


def sample_documents() -> list[Document]:
    """A handbook of a ferry company that does not exist, so a model can answer only from the text."""
    return [Document(entry["text"], entry["id"], entry["title"]) for entry in _sample()]


def sample_questions(documents_each: int) -> list[Question]:
    """Each has its own document among random others."""
    documents = sample_documents()
    chance = random.Random(documents_each)
    questions = []
    for document, entry in zip(documents, _sample(), strict=True):
        others = [other for other in documents if other is not document]
        for number, asked in enumerate(entry["questions"]):
            context = [document, *chance.sample(others, documents_each - 1)]
            chance.shuffle(context)
            questions.append(Question(f"{document.id}#{number}", asked["question"], context, [asked["answer"]]))
    return questions


def built_in_documents(tokens: int | None = None, size: Callable[[Document], int] = lambda _: 0) -> list[Document]:
    """The handbook, and passages of many other kinds. With `tokens`, a sample that has about so many by `size`."""
    documents = [document for document, _ in _built_in()]
    if tokens is None:
        return documents
    shuffled = random.Random(0).sample(documents, len(documents))
    return _filled(shuffled, tokens, size)


def _filled(documents: list[Document], tokens: int, size: Callable[[Document], int]) -> list[Document]:
    """The first ones that fit in so many tokens, and at least one."""
    totals = list(itertools.accumulate(map(size, documents)))
    return documents[: max(1, bisect.bisect(totals, tokens))]


def built_in_questions(
    documents: Sequence[Document], tokens: int, count: int, size: Callable[[Document], int]
) -> list[Question]:
    """On `count` contexts of about so many tokens of these built-in documents. The contexts take turns."""
    first_questions = {document.id: questions[0] for document, questions in _built_in()}
    contexts = []
    for number in range(count):
        shuffled = random.Random(f"{tokens} {number}").sample(documents, len(documents))
        context = _filled(shuffled, tokens, size)
        asked = []
        for document in context:
            first = first_questions[document.id]
            asked.append(Question(f"{document.id}@{number}", first["question"], context, [first["answer"]]))
        contexts.append(random.Random(number).sample(asked, len(asked)))
    return in_turns(contexts)


def in_turns(contexts: Sequence[Sequence[Question]]) -> list[Question]:
    """Each context's first question, then each one's second, and so on."""
    return [question for turn in itertools.zip_longest(*contexts) for question in turn if question]


def _built_in() -> list[tuple[Document, list[dict[str, str]]]]:
    entries = [*_sample(), *_sample("miscellany.json")]
    return [(Document(entry["text"], entry["id"], entry["title"]), entry["questions"]) for entry in entries]


def _sample(name: str = "sample.json") -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = json.loads(resources.files(__package__).joinpath(name).read_bytes())
    return entries
