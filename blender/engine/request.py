"""What the engine is asked for, and the sequences that it makes of that."""

from collections.abc import Mapping
from contextvars import Context, copy_context
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, Protocol

from torch import Tensor

from blender.engine.auditor import AUDITED_TOKENS, LIKELIEST, AuditOrder, Served
from blender.engine.lookup import PromptLookup
from blender.engine.restrictions import Restriction
from blender.engine.sampling import Sampler
from blender.kvcache.block_table import BlockTable
from blender.kvcache.prefix_cache import Provenance
from blender.kvcache.prefix_files import SavedPrefix
from blender.method.divergence import Likeliest
from blender.method.plan import Plan
from blender.method.report import Report
from blender.prompt import Prompt
from blender.settings import BlendSettings, Sampling

FinishReason = Literal["stop", "length"]


class Listener(Protocol):
    """Hears of a request's progress on the engine's thread. Nothing follows `fail`, or the last choice's end.

    Choices are numbered through all of the prompts. After a change of any of its properties, wake the engine.
    """

    @property
    def cancelled(self) -> bool: ...

    @property
    def paused(self) -> bool:
        """Whether it has as many tokens as it can hold for now."""

    @property
    def stops(self) -> Mapping[int, int]:
        """The choices whose text has told it to stop them, each with its number of tokens up to there."""

    def begin(self) -> None:
        """A prompt's prefill starts."""

    def prefilled(self, prompt: int, report: Report) -> None: ...

    def token(self, choice: int, token: int, logits: Tensor) -> None:
        """logits: [vocabulary], on the model's device."""

    def end(self, choice: int, reason: FinishReason, *, sparse: bool) -> None:
        """`sparse` says whether any of its tokens was decoded sparsely."""

    def fail(self, error: Exception) -> None: ...


@dataclass(eq=False)
class Request:
    prompts: list[Prompt]
    """All of one tenant."""
    blend: BlendSettings
    sampling: Sampling
    choices: int
    """For each prompt."""
    listener: Listener
    restriction: Restriction | None = None
    stop_tokens: frozenset[int] = frozenset()
    audit: AuditOrder | None = None
    """For its first choice."""
    saved: Mapping[int, SavedPrefix] = field(default_factory=dict)
    """What the disk had of each prompt when the request arrived."""
    context: Context = field(default_factory=copy_context)
    """The caller's, so that a log line has its request's id."""
    provenances: dict[int, Provenance] = field(default_factory=dict)
    """Of each prompt's first prefill, which a pre-empted sequence repeats."""
    forecasts: dict[int, Plan | None] = field(default_factory=dict)
    """For the prompts that have had to wait, the plan that they would have had then."""
    keep: bool = True
    """Whether its KV may stay in the prefix cache, and its prompt wait for an audit."""

    @property
    def tenant(self) -> str:
        return self.prompts[0].scope.tenant


class Sequence:
    """One choice of one prompt. It has a cache unless it waits for its prefill or has been pre-empted."""

    def __init__(self, request: Request, choice: int) -> None:
        self.request = request
        self.choice = choice
        """Its number among the choices of all of the request's prompts."""
        self.prompt_index = choice // request.choices
        self.number = choice % request.choices
        """Its number among its own prompt's choices."""
        self.prompt = request.prompts[self.prompt_index]
        sampling = request.sampling
        if sampling.seed is not None:
            sampling = replace(sampling, seed=sampling.seed + self.number)
        restriction = request.restriction.fork() if request.restriction else None
        self.sampler = Sampler(sampling, self.prompt.tokens, restriction)
        self.answer = self.sampler.tokens
        self.cache: BlockTable | None = None
        self.provenance = Provenance()
        self.blended_prefix = 0
        """As in its `Prefill`."""
        self.sparse = False
        self.likeliest: list[Likeliest] = []
        """For an audit, what its tokens were taken from."""

    @cached_property
    def lookup(self) -> PromptLookup:
        return PromptLookup(self.prompt.tokens, self.answer)

    @property
    def position(self) -> int:
        """Of its last token, which has no KV yet."""
        return len(self.prompt.tokens) + len(self.answer) - 1

    def note_for_audit(self, logits: Tensor) -> None:
        """logits: [vocabulary], from which its last token was taken."""
        if self._is_audited and self.provenance.plan and len(self.answer) <= AUDITED_TOKENS:
            self.likeliest.append(Likeliest.of(logits[None], LIKELIEST))

    @property
    def _is_audited(self) -> bool:
        return self.request.audit is not None and self.choice == 0

    def served(self) -> Served | None:
        """For one that has ended, what there is to audit."""
        order = self.request.audit
        if order is None or not self._is_audited or not self.request.keep:
            return None
        length = min(self.request.listener.stops.get(0, AUDITED_TOKENS), AUDITED_TOKENS)
        if self.likeliest:
            likeliest = Likeliest.joined(self.likeliest[:length])
            return Served(self.prompt, self.answer[: len(likeliest.tokens)], likeliest=likeliest, order=order)
        if order.milder:
            return Served(self.prompt, self.answer[:length], likeliest=None, order=order)
        return None

    def finish_reason(self, longest: int) -> FinishReason | None:
        """The one place that decides that an answer has ended. A sequence may have `longest` tokens."""
        request = self.request
        if self.choice in request.listener.stops or self.answer[-1] in request.stop_tokens:
            return "stop"
        if len(self.answer) >= request.sampling.max_tokens or self.position + 1 >= longest:
            return "length"
        return None

    def release(self) -> None:
        if self.cache:
            self.cache.release()
            self.cache = None
