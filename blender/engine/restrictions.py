"""Changes an answer's logits by its request's rules, so that only tokens which keep to them can be drawn."""

import copy
import logging
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Self, TypeVar

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

from blender.errors import RulesError
from blender.settings import Rules
from blender.tokenizer.tokenizer import Tokenizer

# Its limits on work hold a step's mask to milliseconds. A verbose error would repeat the whole grammar.
_LIMITS = LLParserLimits(max_items_in_row=20_000, verbose_errors=False)
_STACK_BYTES = 512 << 20  # only the pages that are reached take memory
_STARTING = threading.Lock()

T = TypeVar("T")

log = logging.getLogger(__name__)


def _reason(error: str) -> str:
    return " ".join(error.partition("<non-verbose/>")[0].split())[:300]


def _on_a_deep_stack(work: Callable[[], T]) -> T:
    """llguidance recurses along a chain of references, and a few thousand would overflow a usual stack."""
    with ThreadPoolExecutor(1, "kvblend-grammar") as thread:
        with _STARTING:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()


class Restriction:
    """It follows one answer. Each choice takes a `fork` of its request's."""

    def __init__(self, rules: Rules, vocabulary: int, matcher: LLMatcher | None) -> None:
        self._rules = rules
        self._matcher = matcher
        self._consumed = 0
        """How many of the answer's tokens the matcher has seen."""
        self._bias: Tensor | None = None
        if rules.logit_bias or rules.allowed:
            bias = np.full(vocabulary, -np.inf if rules.allowed else 0, dtype=np.float32)
            bias[list(rules.allowed)] = 0
            bias[list(rules.logit_bias)] += list(rules.logit_bias.values())
            self._bias = torch.from_numpy(bias)

    def fork(self) -> Self:
        other = copy.copy(self)
        if self._matcher:
            other._matcher = self._matcher.deep_copy()
        return other

    def apply(self, logits: Tensor, answer: list[int]) -> None:
        """logits: [vocabulary], changed in place. It may be called again for the same answer."""
        rules = self._rules
        if self._bias is not None:
            logits += self._bias.to(logits.device)
        barred = [last for *start, last in rules.banned if start == answer[max(0, len(answer) - len(start)) :]]
        if len(answer) < rules.min_tokens:
            barred += rules.ends
        if barred:
            logits[barred] = -torch.inf
        if self._matcher:
            logits.masked_fill_(self._outside(self._matcher, answer)[: len(logits)].to(logits.device), -torch.inf)
        may_leave_none = barred or (self._matcher and self._bias is not None)
        if may_leave_none and logits.max() == -torch.inf:
            raise RulesError("Together, the request's format, allowed tokens, bad words and min_tokens leave no token.")

    def _outside(self, matcher: LLMatcher, answer: Sequence[int]) -> Tensor:
        """[at least the vocabulary], true for the tokens that the grammar does not allow next."""
        matcher.consume_tokens(list(answer[self._consumed :]))
        self._consumed = len(answer)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise RulesError(f"The format cannot be followed further: {_reason(matcher.get_error())}")
        return torch.from_numpy(np.unpackbits(~bits, bitorder="little").view(bool))


class RulesCompiler:
    """For one model. Any thread may use it, and compiling a grammar does not hold the GIL."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, stop_tokens: Collection[int]) -> None:
        self._vocabulary = vocabulary
        self._tokenizer = tokenizer
        self._guided: LLTokenizer | None = None
        try:
            size = max(vocabulary, tokenizer.size)
            self._guided = LLTokenizer(tokenizer.definition(), n_vocab=size, eos_token=sorted(stop_tokens) or None)
        except ValueError as error:
            log.warning("Structured output is off, because llguidance cannot read the tokenizer: %s", error)

    def special(self, text: str) -> int | None:
        """The token with this spelling, if a grammar must name it by its number."""
        token = self._tokenizer.added.get(text)
        return token if token is not None and self._guided and self._guided.is_special_token(token) else None

    def is_valid(self, grammar: str) -> bool:
        return not _on_a_deep_stack(partial(LLMatcher.validate_grammar, grammar, self._guided, limits=_LIMITS))

    def restrict(self, rules: Rules) -> Restriction:
        if rules.grammar is None:
            return Restriction(rules, self._vocabulary, None)
        if self._guided is None:
            raise RulesError("Structured output does not work with this model's tokenizer.")
        matcher = _on_a_deep_stack(partial(LLMatcher, self._guided, rules.grammar, log_level=0, limits=_LIMITS))
        matcher.compute_bitmask()
        if matcher.is_error():
            raise RulesError(f"The schema or grammar cannot be used: {_reason(matcher.get_error())}")
        return Restriction(rules, self._vocabulary, matcher)
