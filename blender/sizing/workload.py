"""What is to be sized. Fields are named after the options of `kvblend plan`, and so are the errors."""

import math
from dataclasses import dataclass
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
        lengths, counts = len(self.tokens), self.concurrency
        mistakes = {
            f"--concurrency takes one total, or one count for each of the {lengths} lengths.": (
                len(counts) not in (0, 1, lengths)
            ),
            f"--concurrency is less than the {lengths} lengths in --tokens.": counts and sum(counts) < lengths,
            "--code-bits must be a multiple of 8.": self.code_bits % 8,
            "--image-size needs --images.": self.image_size and not self.images,
            "--prefill-rate must be a number above 0.": (
                self.prefill_rate is not None and not 0 < self.prefill_rate < math.inf
            ),
            "--ratio needs --prefill-rate.": self.ratio is not None and self.prefill_rate is None,
            "--ratio must be above 0, or there is no recomputation for loading to hide behind.": self.ratio == 0,
        }
        for message, made in mistakes.items():
            if made:
                raise UserError(message)

    def requests(self) -> list[tuple[int, int, int]]:
        """Longest first: a length, its requests, and those of them on the busiest data-parallel rank.

        Requests are dealt to the ranks in turn, so the first rank gets both the most and the longest.
        """
        if len(self.concurrency) == len(self.tokens):
            mix = sorted(zip(self.tokens, self.concurrency, strict=True), reverse=True)
        else:
            each, over = divmod(sum(self.concurrency) or len(self.tokens), len(self.tokens))
            mix = [(tokens, each + (i < over)) for i, tokens in enumerate(sorted(self.tokens, reverse=True))]
        requests, dealt = [], 0
        for tokens, count in mix:
            requests.append((tokens, count, -(-(dealt + count) // self.dp) - -(-dealt // self.dp)))
            dealt += count
        return requests
