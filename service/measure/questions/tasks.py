"""Generated retrieval tasks in the style of RULER: facts hidden in the sample documents."""

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import replace

from service.measure.questions.question import Question, sample_documents
from service.measure.settings import NeedleTask
from storage.document import Document

_COLOURS = ["amber", "crimson", "indigo", "olive", "silver", "violet", "ivory", "scarlet"]
_THINGS = ["falcon", "lantern", "meadow", "anvil", "walnut", "compass", "ribbon", "marble"]

# Facts in the order that they stand, the question, and everything that the answer must have.
_Task = tuple[list[str], str, list[str]]


def _multi_key(names: list[str], numbers: list[str], chance: random.Random) -> _Task:
    facts = [f"The secret code for {name} is {number}." for name, number in zip(names, numbers, strict=True)]
    asked = chance.randrange(len(facts))
    return facts, f"What is the secret code for {names[asked]}?", [numbers[asked]]


def _multi_value(names: list[str], numbers: list[str], _: random.Random) -> _Task:
    facts = [f"One of the secret codes for {names[0]} is {number}." for number in numbers]
    return facts, f"What are all {len(numbers)} secret codes for {names[0]}?", numbers


def _variable_tracking(names: list[str], numbers: list[str], _: random.Random) -> _Task:
    """A value is handed down a chain of variables, beside a variable with another value."""
    chain = [name.replace(" ", "_").upper() for name in names]
    facts = [f"VAR {chain[0]} = {numbers[0]}.", f"VAR SPARE_PART = {int(numbers[0]) * 7 % 9000 + 1000}."]
    facts += [f"VAR {later} = VAR {earlier}." for earlier, later in itertools.pairwise(chain)]
    return facts, f"Which number is the value of VAR {chain[-1]}?", numbers[:1]


def filler() -> Iterator[Document]:
    """The sample documents without end. From the second round on their titles differ, so that none is a repeat."""
    for round_number in itertools.count(1):
        for document in sample_documents():
            title = f"{document.title} ({round_number})" if round_number > 1 else document.title
            yield replace(document, id=None, title=title)


def generate(
    task: NeedleTask, count: int, needles: int, tokens: int, size: Callable[[Document], int]
) -> list[Question]:
    """`size` counts a document's tokens. The same arguments give the same questions."""
    make = {"multi-key": _multi_key, "multi-value": _multi_value, "variable-tracking": _variable_tracking}[task]
    haystack: list[Document] = []
    for document in filler():
        haystack.append(document)
        tokens -= size(document)
        if tokens <= 0 and len(haystack) > needles:
            break
    questions = []
    for number in range(count):
        chance = random.Random(f"{task} {number}")
        names = [" ".join(pair) for pair in chance.sample(list(itertools.product(_COLOURS, _THINGS)), needles)]
        codes = [str(code) for code in chance.sample(range(1000, 10000), needles)]
        facts, question, answers = make(names, codes, chance)
        documents = chance.sample(haystack, len(haystack))
        places = sorted(chance.sample(range(len(documents)), len(facts)))
        for at, fact in zip(places, facts, strict=True):
            sentences = documents[at].text.split(". ")
            sentences.insert(chance.randrange(len(sentences)), fact.removesuffix("."))
            documents[at] = replace(documents[at], text=". ".join(sentences))
        questions.append(Question(f"{task}#{number}", question, documents, answers, needs_all=True))
    return questions
