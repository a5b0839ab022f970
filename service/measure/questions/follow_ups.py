"""Other kinds of request on given questions' documents. They have no labels, so KL alone scores them.

Both are hard cases for a probe. An open-ended request does not say where to look, and a second turn starts from KV
that was blended for the first.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from service.measure.questions.question import Question
from service.prompts.messages import Message

_REQUESTS = (
    "Summarise this.",
    "List the main topics of these documents.",
    "What is the most surprising fact here, and why?",
    "Write three quiz questions about the text above.",
)
_FOLLOW_UP = "What else do the documents say about that?"


def _by_context(questions: Sequence[Question]) -> list[list[Question]]:
    contexts = defaultdict(list)
    for question in questions:
        contexts[question.messages("")[0].context].append(question)
    return list(contexts.values())


def open_ended(questions: Sequence[Question], count: int) -> list[Question]:
    """The contexts take turns, and so do the requests."""
    contexts = [on_context[0] for on_context in _by_context(questions)]
    pairs = [
        (first, (at + turn) % len(_REQUESTS)) for turn in range(len(_REQUESTS)) for at, first in enumerate(contexts)
    ]
    return [
        replace(
            first, id=f"{first.id}/open-{request + 1}", text=_REQUESTS[request], answers=(), kind=None, open_ended=True
        )
        for first, request in pairs[:count]
    ]


def second_turns(
    questions: Sequence[Question], count: int, full_answers: Callable[[Sequence[Question]], list[str]]
) -> list[Question]:
    """After full prefill's answer, the user asks the context's next question, or for more if it has no other."""
    turns = []
    for on_context in _by_context(questions):
        for turn, first in enumerate(on_context):
            following = on_context[(turn + 1) % len(on_context)]
            then = following.content if len(on_context) > 1 else _FOLLOW_UP
            turns.append((turn, first, then))
    turns.sort(key=lambda entry: entry[0])  # so that the contexts take turns
    turns = turns[:count]
    answers = full_answers([first for _, first, _ in turns])
    return [
        replace(
            first,
            id=f"{first.id}/2",
            answers=(),
            kind=None,
            follow_up=(Message("assistant", answer), Message("user", then)),
        )
        for (_, first, then), answer in zip(turns, answers, strict=True)
    ]
