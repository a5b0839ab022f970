"""What is to be sized. Fields are named after the options of `kvblend plan`, and so are the errors."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from blender.settings import KVDtype, Quantization
from storage.errors import UserError

FloatDtype = Literal["float32", "bfloat16", "float16"]
CacheDtype = Literal["float32", "bfloat16", "float16", "int8"]

SEGMENT_TOKENS = 512
RATIO = 0.2


@dataclass(frozen=True)
class Workload:
    tokens: tuple[int, ...]
    concurrency: tuple[int, ...] = ()
    """A count for each length, or one total for all. Empty is one request of each."""
    dtype: FloatDtype = "bfloat16"
    kv_dtype: KVDtype | None = None
    indexer_dtype: CacheDtype | None = None
    code_bits: int = 0
    tp: int = 1
    dp: int = 1
    speculative_tokens: int = 0
    mtp: bool = False
    images: int = 0
    image_size: tuple[int, int] | None = None
    corpus_tokens: int | None = None
    segment_tokens: int = SEGMENT_TOKENS
    prefill_rate: float | None = None
    ratio: float | None = None
    quantization: Quantization | None = None

    def __post_init__(self) -> None:
        lengths = len(self.tokens)
        if len(self.concurrency) not in (0, 1, lengths):
            raise UserError(f"--concurrency takes one total, or one count for each of the {lengths} lengths.")
        if self.concurrency and sum(self.concurrency) < lengths:
            raise UserError(f"--concurrency is less than the {lengths} lengths in --tokens.")
        if self.code_bits % 8 != 0:
            raise UserError("--code-bits must be a multiple of 8.")
        if self.image_size and not self.images:
            raise UserError("--image-size needs --images.")
        if self.prefill_rate is not None and not 0 < self.prefill_rate < math.inf:
            raise UserError("--prefill-rate must be a number above 0.")
        if self.ratio is not None and self.prefill_rate is None:
            raise UserError("--ratio needs --prefill-rate.")
        if self.ratio == 0:
            raise UserError("--ratio must be above 0, or there is no recomputation for loading to hide behind.")

    def requests(self) -> list[tuple[int, int, int]]:
        """Longest first: a length, its requests, and those of them on the busiest data-parallel rank.

        Requests are dealt to the ranks in turn, so the first rank gets both the most and the longest.
        """
        if len(self.concurrency) == len(self.tokens):
            mix = sorted(zip(self.tokens, self.concurrency, strict=True), reverse=True)
        else:
            total = sum(self.concurrency) or len(self.tokens)
            each, left_over = divmod(total, len(self.tokens))
            longest_first = sorted(self.tokens, reverse=True)
            mix = [(tokens, each + 1 if index < left_over else each) for index, tokens in enumerate(longest_first)]
        requests = []
        dealt = 0
        for tokens, count in mix:
            on_first_rank = math.ceil(Fraction(dealt + count, self.dp)) - math.ceil(Fraction(dealt, self.dp))
            requests.append((tokens, count, on_first_rank))
            dealt += count
        return requests
