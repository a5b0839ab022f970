"""What each arm made of one question."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from blender.prompt import Prompt
from blender.tokenizer.template_habits import HARMONY_TAGS
from blender.tokenizer.tokenizer import Tokenizer
from service.answers.parsing import Parsing
from service.answers.reasoning import thinking_after
from service.measure.questions.question import Question
from service.measure.trials.trial import Trial

Json = dict[str, Any]


@dataclass(frozen=True)
class Reply:
    answer: str
    """What follows the thinking. Only this is scored."""
    thinking: str

    @classmethod
    def parse(cls, tokenizer: Tokenizer, prompt: Prompt, tokens: list[int]) -> Self:
        """As a server parts an answer."""
        has_channels = tokenizer.call_form == "harmony"
        detokenizer = tokenizer.detokenizer(tags=HARMONY_TAGS if has_channels else ())
        text = "".join(map(detokenizer.add, tokens)) + detokenizer.rest()
        parsing = Parsing(thinking=thinking_after(tokenizer, prompt.tokens), channels=has_channels)
        thinking, answer, _ = parsing.parser(tokenizer.think_tags).add(text, final=True)
        return cls(answer, thinking)

    @property
    def is_only_thinking(self) -> bool:
        return bool(self.thinking) and not self.answer.strip()


@dataclass(frozen=True)
class Alternative:
    reply: Reply
    passages: int
    tokens: int
    """Of its prompt."""
    seconds: float | None
    """To the first token, if that was taken."""


@dataclass(frozen=True)
class Outcome:
    question: Question
    context: str
    """The same for questions on the same passages."""
    tokens: int
    alike: bool
    """Whether it needs passages that look alike."""
    full: Reply
    full_seconds: float | None
    trials: list[Trial]
    replies: list[Reply]
    """One for each of the trials."""
    alternatives: dict[str, Alternative]
    """By their methods. A question without labels has none."""

    def is_right(self, reply: Reply) -> bool:
        return self.question.is_met_by(reply.answer)

    def as_json(self) -> Json:
        def scored(reply: Reply) -> Json:
            return asdict(reply) | {"right": self.is_right(reply) if self.question.answers else None}

        alternatives = {}
        for method, alternative in self.alternatives.items():
            cost = {"passages": alternative.passages, "tokens": alternative.tokens, "seconds": alternative.seconds}
            alternatives[method] = scored(alternative.reply) | cost
        return {
            "question": asdict(self.question),
            "context": self.context,
            "tokens": self.tokens,
            "alike": self.alike,
            "retrieval_found_label": self.question.retrieval_found_label,
            **{f"full_{name}": value for name, value in scored(self.full).items()},
            "full_seconds": self.full_seconds,
            "trials": [asdict(trial) | scored(reply) for trial, reply in zip(self.trials, self.replies, strict=True)],
            "alternatives": alternatives,
        }
