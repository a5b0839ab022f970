"""The geometry of a layer's cache, which the pool, the store and `plan` share. Nothing here imports torch."""

from dataclasses import dataclass
from typing import Self

BLOCK_TOKENS = 64
PAGE_ALIGNMENT = 512
SCALE_BYTES = 4
MOST_STATES = 6
"""That a sequence holds at once: where a pass starts and ends, and the snapshots on its way."""
SHORTEST_SAVED_PREFIX = 512
"""In tokens. A shorter one is soon computed, and does not go to the disk."""
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1}


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass(frozen=True)
class CacheSpec:
    """An attention layer keeps `planes * kv_heads` rows of `width` numbers for each token.

    The planes are keys and values. MLA has one plane and one head: the latent, and then the rotary key.
    """

    planes: int
    kv_heads: int
    width: int
    sliding_window: int | None = None
    """With a sliding window, how many positions a token sees, its own included."""
    source: int | None = None
    """The earlier layer whose KV this one reads, if it keeps none of its own."""

    @classmethod
    def delta_net(cls, heads: int, key_width: int, value_width: int, taps: int) -> Self:
        """A recurrent layer keeps nothing for a token. Each head has `width` float32 numbers for the whole sequence.

        They are its matrix, [key width, value width], and then its last queries, keys and values before convolution.
        """
        return cls(0, heads, key_width * value_width + (taps - 1) * (2 * key_width + value_width))

    @property
    def is_recurrent(self) -> bool:
        return not self.planes

    @property
    def has_kv(self) -> bool:
        """Of its own, for each token."""
        return self.source is None and not self.is_recurrent

    def row_bytes(self, dtype: str) -> int:
        """A quantised row ends in its float32 scale. int4 packs 16 numbers at a time."""
        if dtype == "int4":
            return -(-self.width // 16) * 8 + SCALE_BYTES
        return self.width * ITEM_BYTES[dtype] + (SCALE_BYTES if dtype == "int8" else 0)

    def token_bytes(self, dtype: str) -> int:
        return self.planes * self.kv_heads * self.row_bytes(dtype)

    def page_bytes(self, dtype: str) -> int:
        """A block's tokens in this layer, with the padding that aligns the next page."""
        return -(-BLOCK_TOKENS * self.token_bytes(dtype) // PAGE_ALIGNMENT) * PAGE_ALIGNMENT

    def first_block(self, tokens: int) -> int:
        """The first block that a sequence of this length still needs."""
        return max(0, tokens - self.sliding_window) // BLOCK_TOKENS if self.sliding_window else 0

    def pages(self, tokens: int) -> int:
        """How many a sequence holds once its prompt has been read."""
        return blocks_for(tokens) - self.first_block(tokens)
