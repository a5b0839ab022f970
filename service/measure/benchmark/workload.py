"""The prompts that a benchmark times."""

import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from service.measure.questions.question import Question
from service.measure.questions.tasks import filler
from service.prompts.builder import PromptBuilder
from storage.document import Document


def make_rounds(questions: Sequence[Question], tokens: int, rounds: int, builder: PromptBuilder) -> list[Question]:
    """Prompts of about `tokens` tokens over one set of documents, each with its own question and order.

    The documents are the questions' own while they last, and the built-in sample after that.
    """
    asked = [questions[number % len(questions)] for number in range(rounds)]
    room = tokens - len(replace(asked[0], documents=[]).prompt(builder).tokens)
    chosen: dict[str, Document] = {}
    for document in chain((document for question in questions for document in question.documents), filler()):
        if document.body in chosen:
            continue
        size = sum(len(segment.tokens) for segment in builder.cut(document.body)) + 2  # and the blank line
        if size >= room:
            characters = max(1, len(document.text) * room // size)
            chosen[document.body] = replace(document, text=document.text.lstrip()[:characters])
            break
        chosen[document.body] = document
        room -= size
    documents = [replace(document, id=str(number)) for number, document in enumerate(chosen.values())]
    chance = random.Random(tokens)
    return [replace(question, documents=chance.sample(documents, len(documents))) for question in asked]
