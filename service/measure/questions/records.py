"""Generated questions on passages that look alike: records of one form, and two versions of one document."""

import itertools
import json
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

from service.measure.questions.question import Question, in_turns
from service.measure.questions.tasks import filler
from service.measure.settings import RecordTask
from storage.document import Document

_RECORDS = 12  # a longer context has longer records, and more of them only when the form has no more clauses
_QUESTIONS_A_CONTEXT = 16
_YEARS = (2019, 2024)
_STARTS = ("Ash", "Bram", "Cald", "Dun", "Elm", "Fen", "Gar", "Hol", "Kirk", "Lang", "Mar", "Nor", "Oak", "Ros")
_ENDS = ("bury", "croft", "dale", "field", "gate", "holm", "leigh", "mere", "ridge", "stead", "ton", "wick", "worth")

Form = dict[str, Any]
Size = Callable[[Document], int]


@dataclass(frozen=True)
class _Record:
    subject: str
    document: Document
    figures: dict[str, str]
    """By what each is about."""


def generate(task: RecordTask, count: int, tokens: int, size: Size, fewest: int | None = None) -> list[Question]:
    """The contexts take turns, and so do the forms. There are at least `fewest`, or else one of each form.

    `size` counts a document's tokens.
    """
    forms: list[Form] = json.loads(resources.files(__package__).joinpath("forms.json").read_bytes())
    each = len(_YEARS) * len(forms[0]["facts"]) if task == "two-versions" else _QUESTIONS_A_CONTEXT
    contexts = []
    for number in range(max(fewest or len(forms), math.ceil(count / each))):
        chance = random.Random(f"{task} {tokens} {number}")
        form = forms[number % len(forms)]
        records = _versions(form, chance) if task == "two-versions" else _records(form, tokens, size, chance)
        documents = [record.document for record in records]
        if task == "two-versions":
            documents = _among_others(documents, tokens, size, chance)
        groups = list(itertools.permutations(records, 2 if task == "two-records" else 1))
        asked = chance.sample(list(itertools.product(groups, records[0].figures)), each)
        questions = [
            _question(f"{task}#{number}.{at}", group, about, documents) for at, (group, about) in enumerate(asked)
        ]
        contexts.append(questions)
    return in_turns(contexts)[:count]


def _question(name: str, records: Sequence[_Record], about: str, documents: Sequence[Document]) -> Question:
    subjects = " and of ".join(record.subject for record in records)
    text = f"What is the {about} of {subjects}?"
    if len(records) > 1:
        text = f"Compare the {about} of {subjects}. Give both."
    labels = [record.figures[about] for record in records]
    return Question(name, text, documents, labels, needs_all=True, answer_start=f"The {about} of {subjects} is")


def _names(chance: random.Random) -> list[str]:
    names = ["".join(parts) for parts in itertools.product(_STARTS, _ENDS)]
    return chance.sample(names, len(names))


def _record(form: Form, name: str, clauses: int, chance: random.Random, note: str = "") -> _Record:
    """The facts are spread evenly among the first so many clauses."""
    facts = form["facts"]
    lines = [form["opening"].format(name=name) + note]
    figures = {fact["about"]: str(chance.randint(*fact["range"])) for fact in facts}
    for at, fact in enumerate(facts):
        lines += form["clauses"][at * clauses // len(facts) : (at + 1) * clauses // len(facts)]
        lines.append(fact["line"].format(figures[fact["about"]]))
    return _Record(form["subject"].format(name=name) + note, Document(form["separator"].join(lines)), figures)


def _records(form: Form, tokens: int, size: Size, chance: random.Random) -> list[_Record]:
    """About so many tokens of them, each with as many clauses as leave room for the usual number of records."""
    names = _names(chance)
    sizes = [size(_record(form, names[0], clauses, chance).document) for clauses in range(len(form["clauses"]) + 1)]
    fitting = [record_tokens for record_tokens in sizes if _RECORDS * record_tokens <= tokens]
    clauses = max(0, len(fitting) - 1)
    count = max(4, tokens // sizes[clauses])
    return [_record(form, name, clauses, chance) for name in names[:count]]


def _versions(form: Form, chance: random.Random) -> list[_Record]:
    name = _names(chance)[0]
    return [_record(form, name, len(form["clauses"]), chance, f" ({year} version)") for year in _YEARS]


def _among_others(documents: Sequence[Document], tokens: int, size: Size, chance: random.Random) -> list[Document]:
    """Shuffled with as many sample documents as fit in so many tokens."""
    context = list(documents)
    room = tokens - sum(map(size, documents))
    for document in filler():
        room -= size(document)
        if room < 0:
            break
        context.append(document)
    return chance.sample(context, len(context))
