"""Scripted conversations of an agent that looks things up, and the ways in which its client moves the history."""

import json
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import accumulate

from service.measure.questions.question import Question
from service.prompts.messages import Message

TURNS = 20
ASKED_AT = (3, TURNS)
_LONGEST_RESULT = 170
_SYSTEM = "You answer from the results of your tools. Reply with the answer only, in a few words. /no_think"
_PARTS = ["upload", "download", "retry", "cache", "worker", "socket", "backup", "index", "search", "report", "mail"]
_LIMITS = ["timeout", "limit", "interval", "size", "delay"]


class Shape(StrEnum):
    WINDOW = "window"
    """The oldest exchanges are dropped."""
    COMPACTION = "compaction"
    """A summary takes their place, and is written anew in each turn."""
    CLOCK = "clock"
    """The system prompt has a request id and the time."""
    STILL = "still"
    """The history only grows."""


@dataclass(frozen=True)
class Exchange:
    """A request, a tool's call, its result with the first of the `questions` about it, and the answer."""

    tool: str
    subject: str
    result: str
    questions: Sequence[Question]

    def messages(self) -> list[Message]:
        """As a chat template without tools gets them."""
        call = json.dumps({"name": self.tool, "arguments": {"name": self.subject}})
        first = self.questions[0]
        texts = [f"Get {self.subject}.", call, f"{self.result}\n\n{first.content}", first.answers[0]]
        return list(map(Message, ["user", "assistant"] * 2, texts))


def _searches(questions: Sequence[Question], count: Callable[[str], int]) -> list[Exchange]:
    """Each short passage, with the questions that it alone answers."""
    asked: dict[str, list[Question]] = defaultdict(list)
    for question in questions:
        bodies = [document.body for document in question.documents]
        if len(own := [body for body in bodies if any(label in body for label in question.answers)]) == 1:
            asked[own[0]].append(question)
    short = (body for body in asked if count(body) <= _LONGEST_RESULT)
    return [Exchange("search", " ".join(body.split()[:3]), body, asked[body]) for body in short]


def _two_versions(chance: random.Random) -> tuple[Exchange, Exchange]:
    """A file with line numbers, and the same after one line has been inserted and two have been changed."""
    path, pairs = f"{chance.choice(_PARTS)}{chance.randrange(100)}.toml", [(a, b) for a in _PARTS for b in _LIMITS]
    inserted, *names = (f"{part}_{limit}" for part, limit in chance.sample(pairs, 51))
    old = [(name, chance.randrange(100, 1000)) for name in names]
    new, changed = list(old), (chance.randrange(20, 25), chance.randrange(42, 48))
    for line in changed:
        new[line] = (names[line], chance.choice([value for value in range(100, 1000) if value != old[line][1]]))
    asked = [new[line] for line in changed]
    new.insert(chance.randrange(1, 5), added := (inserted, chance.randrange(100, 1000)))

    def read(lines: Sequence[tuple[str, int]], wanted: Sequence[tuple[str, int]]) -> Exchange:
        text = "\n".join(f"{number}\t{name} = {value}" for number, (name, value) in enumerate(lines, 1))
        form = "What is {} in the newest version of " + f"{path}?"
        return Exchange(
            "read", path, text, [Question(name, form.format(name), [], [str(value)]) for name, value in wanted]
        )

    return read(old, old[10:11]), read(new, [old[30], *asked, added])


class Script:
    """Its history has `tokens` from the first turn on. With `files`, one is read twice ahead of each of `ASKED_AT`."""

    def __init__(
        self, questions: Sequence[Question], count: Callable[[str], int], tokens: int, seed: int, *, files: bool
    ) -> None:
        chance, self._tokens, self._seed = random.Random(seed), tokens, seed
        chance.shuffle(exchanges := _searches(questions, count))

        def sizes() -> list[int]:
            return [sum(count(one.content) + 6 for one in exchange.messages()) for exchange in exchanges]

        self._first = next(index for index, total in enumerate(accumulate(sizes())) if total >= tokens)
        for turn in ASKED_AT if files else ():
            exchanges[self._first + turn - 5], exchanges[self._first + turn - 2] = _two_versions(chance)
        if len(exchanges) < self._first + TURNS:
            raise ValueError(f"The file has {len(exchanges)} short passages with questions, which is too few.")
        self._exchanges, self._sizes = exchanges, sizes()

    def _kept(self, shape: Shape, turn: int) -> range:
        end = self._first + turn
        totals = accumulate(reversed(self._sizes[:end]))
        count = next((count for count, total in enumerate(totals, 1) if total >= self._tokens), end)
        return range(end - count if shape in (Shape.WINDOW, Shape.COMPACTION) else 0, end)

    def messages(self, shape: Shape, turn: int) -> list[Message]:
        """They end in the turn's answer. Turns count from 1."""
        kept, request = self._kept(shape, turn), random.Random(f"{self._seed} {turn}").getrandbits(32)
        clock = f"Request {request:x} at 10:{turn:02}. " * (shape == Shape.CLOCK)
        messages = [Message("system", clock + _SYSTEM)]
        if shape == Shape.COMPACTION:
            subjects = "; ".join(exchange.subject for exchange in self._exchanges[: kept.start][-8:])
            messages += [Message("user", f"Summary of {turn} turns: we read {subjects}."), Message("assistant", "OK.")]
        return [*messages, *(message for index in kept for message in self._exchanges[index].messages())]

    def questions(self, shape: Shape, turn: int, most: int) -> Iterator[tuple[str, Question]]:
        """Each with its tool: all those on the last file, and a sample of the others."""
        exchanges = [self._exchanges[index] for index in self._kept(shape, turn)]
        reads = [exchange for exchange in exchanges if exchange.tool == "read"]
        others = [one for exchange in exchanges[:-1] if exchange.tool != "read" for one in exchange.questions[1:]]
        yield from (("read", one) for exchange in reads[-1:] for one in exchange.questions[1:])
        yield from (("search", one) for one in random.Random(self._seed).sample(others, min(most, len(others))))
