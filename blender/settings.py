"""What a request or an operator chooses. Nothing here imports torch, so the command line starts quickly."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Mode = Literal["auto", "blend", "full"]
TokenSelectorName = Literal["full-view", "digest", "deviation", "leading"]
SelectorName = Literal["passages", TokenSelectorName]
ComputeDtype = Literal["auto", "float32", "bfloat16", "float16"]
KVDtype = Literal["int4", "int8", "float16", "bfloat16", "float32"]
Quantization = Literal["int8", "int4"]

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_RECORD_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
DEFAULT_SELECTOR: SelectorName = "passages"
KL_BUDGET = 0.02
PROBES: tuple[TokenSelectorName, ...] = ("full-view", "digest")


@dataclass(frozen=True)
class BlendSettings:
    """The profile fills in what is None."""

    mode: Mode = "auto"
    ratio: float | None = None
    selector: SelectorName | None = None
    prefix_cache: bool = field(default=True, compare=False)
    """Whether it may take KV past its first segment from there. Settings that differ only in this share their KV."""
    added: float = 0
    """What audits have added to the profile's ratio."""

    @property
    def is_exact(self) -> bool:
        return self.mode == "full" or 1 in (self.ratio, self.added)

    @property
    def leaves_ratio_open(self) -> bool:
        return self.ratio is None and self.mode != "full"

    @property
    def by_passage(self) -> bool:
        return self.selector in (None, "passages")

    @property
    def follows_needs(self) -> bool:
        """Whether the request's question sets how much is recomputed."""
        return self.by_passage and self.leaves_ratio_open


@dataclass(frozen=True)
class BlendPlan:
    """A request's blend settings with nothing left open."""

    selector: TokenSelectorName
    """What scores the tokens."""
    ratio: float
    by_passage: bool = False
    """Whether whole passages go ahead of the best-scored tokens."""

    @property
    def name(self) -> SelectorName:
        return "passages" if self.by_passage else self.selector

    def recomputed(self, stored: int) -> int:
        return round(self.ratio * stored)


@dataclass(frozen=True)
class ModelSettings:
    model: str = DEFAULT_MODEL
    device: str = "auto"
    dtype: ComputeDtype = "auto"
    kv_dtype: KVDtype | None = None
    """None leaves it to the store."""
    profile: Path | None = None
    int8: bool | None = None
    """Overrides the profile."""
    quantization: Quantization | None = None
    chat_template: str | None = None
    """The text of one, in place of the model's own."""


@dataclass(frozen=True)
class MemorySettings:
    pool_size: int | None = None
    """None sizes the pool by the memory that is free."""
    int8_pool: bool = False
    prefix_cache_size: int | None = None
    """None leaves it all that requests do not need."""
    max_model_len: int | None = None
    """The longest prompt and answer together. None is the model's window."""


@dataclass(frozen=True)
class SchedulerSettings:
    max_running: int = 32
    background_share: float = 0.05
    """Of a busy engine's time, for precomputes that no client waits for."""
    speculative_tokens: int = 8
    """The most that prompt lookup drafts for a sequence in one step."""


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    min_p: float = 0.0


@dataclass(frozen=True)
class Rules:
    """Which tokens an answer may have."""

    grammar: str | None = None
    """In llguidance's form."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed: tuple[int, ...] = ()
    """Empty allows all."""
    banned: tuple[tuple[int, ...], ...] = ()
    """Runs of tokens that must not be completed."""
    min_tokens: int = 0
    ends: frozenset[int] = frozenset()
    """The tokens that end it, which must not come before `min_tokens`."""

    @property
    def restrict(self) -> bool:
        return self != Rules(ends=self.ends)
