"""Decides how many of the retrieved passages go into a prompt, so that the model's window also holds the answer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from service.errors import RequestError
from service.prompts.builder import PromptBuilder
from service.prompts.messages import Message
from storage.search.retrieval import Found, Hit

Built = TypeVar("Built")

_ANSWER_TOKENS = 512  # that are kept free, unless the request says


class PassageFitter:
    """For one request. `fit` has its prompts built, and the code that builds them calls `add_passages`."""

    def __init__(self, builder: PromptBuilder, window: int, answer_tokens: int | None, warnings: list[str]) -> None:
        self._builder = builder
        self._warnings = warnings
        self._longest_prompt = window - min(answer_tokens or _ANSWER_TOKENS, window // 4)
        self._leaves_all_out = False
        self._room: int | None = None
        """The tokens that a prompt's passages may take, once it is known that not all of them fit."""
        self.hits: list[Hit] = []
        """The passages that the last build has put in."""

    def fit(self, build: Callable[[], Built], length_of: Callable[[Built], int]) -> Built:
        """Builds with all passages, and if that is too long, with as many of the best as there is room for.

        Only a build shows how many tokens the template, the tools and the messages take. So the room is measured by
        one without passages.
        """
        try:
            whole = build()
            if length_of(whole) <= self._longest_prompt or not self.hits:
                return whole
        except RequestError as error:
            if error.code != "context_length_exceeded" or not self.hits:
                raise

        self.hits = []
        self._leaves_all_out = True
        length_without_passages = length_of(build())
        self._leaves_all_out = False
        self._room = max(0, self._longest_prompt - length_without_passages)
        return build()

    def add_passages(self, message: Message, found: Sequence[Found], *, cites: bool) -> Message:
        """The message with those of `found` that the present build takes. The best come first."""
        whole = replace(message, retrieved=[one.passage for one in found], cites=cites)
        if self._leaves_all_out:
            count = 0
        elif self._room is None:
            count = len(found)
        else:
            count = self._count_within(whole, self._room)
            if count < len(found):
                warning = f"Only {count} of the {len(found)} passages that were found fit the model's window."
                self._warnings.append(warning)
        self.hits += [one.hit for one in found[:count]]
        return replace(whole, retrieved=whole.retrieved[:count])

    def _count_within(self, message: Message, room: int) -> int:
        tokens = 0
        for index, passage in enumerate(message.retrieved):
            text = f"{message.label(index)}{passage.text}\n\n"
            tokens += len(self._builder.encode(text)) + 1  # it may take one more beside its neighbours
            if tokens > room:
                return index
        return len(message.retrieved)
