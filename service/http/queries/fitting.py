"""Decides how many of the retrieved passages go into a prompt, so that the model's window also holds the answer."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from service.errors import TooLongError
from service.prompts.builder import PromptBuilder
from service.prompts.messages import Message, best_last
from storage.search.retrieval import Found, Hit

Built = TypeVar("Built")

_ANSWER_TOKENS = 512  # that are kept free, unless the request says
_EDGE_TOKENS = 8  # at most so many come or go when a text is tokenised alone, and not between its neighbours


class PassageFitter:
    """For one request. `fit` has its prompts built, and the code that builds them calls `add_passages`."""

    def __init__(
        self, builder: PromptBuilder, window: int, answer_tokens: int | None, warnings: list[str], *, prompts: int
    ) -> None:
        self._count_tokens = functools.cache(lambda text: len(builder.encode(text)))
        self._warnings = warnings
        self._longest_prompt = window - min(answer_tokens or _ANSWER_TOKENS, window // 4)
        self._prompts = prompts
        self._with_all_passages: Message | None = None
        """The message that was last given passages."""
        self._leaves_all_out = False
        self._room: int | None = None
        """The tokens that a prompt's passages may take, once it is known that not all of them fit."""
        self.hits: list[Hit] = []
        """The passages that the last build has put in, the best first."""

    def fit(self, build: Callable[[], Built], length_of: Callable[[Built], int]) -> Built:
        """Builds with all passages, and if that is too long, again with as many of the best as there is room for.

        Only a build shows how many tokens the template, the tools and the messages take. The first one nearly always
        shows it closely enough. If not, one without passages measures it.
        """
        try:
            whole = build()
            length = length_of(whole)
            if length <= self._longest_prompt or not self.hits:
                return whole
        except TooLongError as error:
            if not self.hits or not error.tokens.isdecimal():  # what is too long to be counted is not the passages
                raise
            length = int(error.tokens)

        self.hits = []
        self._room = self._room_from(length)
        if self._room is None:
            self._leaves_all_out = True
            self._room = self._longest_prompt - length_of(build())
            self._leaves_all_out = False
        return build()

    def _room_from(self, length: int) -> int | None:
        """From the length of the prompt with all passages. None if that leaves in doubt how many fit."""
        message = self._with_all_passages
        if message is None or self._prompts > 1:  # the longest decides for all, and may not have been reached
            return None
        passages = self._count_tokens(replace(message, documents=()).context)
        room = self._longest_prompt - (length - passages)
        if self._count_within(message, room - _EDGE_TOKENS) != self._count_within(message, room + _EDGE_TOKENS):
            return None
        return room

    def add_passages(self, message: Message, found: Sequence[Found], *, cites: bool) -> Message:
        """The message with those of `found` that the present build takes. `found` has the best first."""
        ranked = [result.passage for result in found]
        whole = replace(message, retrieved=best_last(ranked), cites=cites)
        self._with_all_passages = whole
        if self._leaves_all_out:
            count = 0
        elif self._room is None:
            count = len(found)
        else:
            count = self._count_within(whole, self._room)
            if count < len(found):
                warning = f"Only {count} of the {len(found)} passages that were found fit the model's window."
                self._warnings.append(warning)
        self.hits += [result.hit for result in found[:count]]
        return replace(whole, retrieved=best_last(ranked[:count]))

    def _count_within(self, message: Message, room: int) -> int:
        """How many of the best passages fit in so many tokens."""
        tokens = 0
        for count, index in enumerate(reversed(range(len(message.retrieved)))):
            text = f"{message.label(index)}{message.retrieved[index].text}\n\n"
            tokens += self._count_tokens(text) + 1  # it may take one more beside its neighbours
            if tokens > room:
                return count
        return len(message.retrieved)
