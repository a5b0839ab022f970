"""How a prompt gets to its first token: where each token's KV comes from, what is recomputed, and why."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from blender.kvcache.moving import Move
from blender.kvcache.prefix_cache import PrefixMatch
from blender.prompt import Lookup, Prompt
from blender.settings import BlendPlan, TokenSelectorName
from blender.specs import SHORTEST_SAVED_PREFIX


class Reason(StrEnum):
    """Each value is the sentence that the user gets."""

    AUDITS = "Audits of blended answers were over budget, so more is recomputed."
    ASKED_FOR_FULL = "The request asked for full prefill."
    ASKED_FOR_BLEND = "The request asked for blending."
    MODEL_UNMEASURED = "Blending has not been measured on this model yet."
    SELECTOR_UNMEASURED = "The selector has not been measured on this model. Give a ratio, or calibrate it."
    OVER_BUDGET = "No blend met the quality budget on this model."
    TOO_ALIKE = "The passages look alike, and a safe blend for this question would not halve the time."
    MOVED = "Text that this conversation had computed was reused where it now stands."
    QUICKER = "Blending was predicted to be quicker than full prefill."
    BLENDED_PREFIX = "The prefix cache had KV that was blended for an earlier request."
    NO_SEGMENT = "The prompt has no known segment."
    ALL_IN_PREFIX = "The prefix cache had the KV of all segments."
    NOT_STORED = "The segments have no stored KV yet."
    NOTHING_LEFT = "The ratio left no token to reuse."
    NO_QUICKER = "Blending was not predicted to halve the time of full prefill."


@dataclass(frozen=True)
class Shortcuts:
    """Work that a blend leaves out, where the profile has found that it changes little."""

    shares_separators: bool = False
    """Whether the separators between passages share their KV."""
    digest_layers: Sequence[int] = ()
    """Those in which the rows among the passages see the stored tokens that are far from them only through digests."""
    last_layer: int | None = None
    """The last in which the recomputed tokens get fresh KV, if they keep their stored KV in later ones."""


@dataclass(frozen=True)
class Recompute:
    """Which of the tokens that have approximate KV are computed anew."""

    count: int
    passages: Sequence[range]
    """These go first, in turn."""
    scorer: TokenSelectorName
    """It ranks the others."""
    in_cache: np.ndarray
    """The positions that are open to it without having stored KV: moved history, and a blended prefix's stale ones."""
    shifts_others: bool
    """Whether the stored tokens that stay are moved by the error that the recomputed ones turn out to have."""
    shortcuts: Shortcuts = Shortcuts()


@dataclass(frozen=True)
class Plan:
    """A token's KV comes from the cached prefix, from moved history or from a segment, or else it is computed.

    It holds no block, so it can be run only until the pool next gives one out.
    """

    prompt: Prompt
    known: PrefixMatch
    """The cached prefix that it starts from."""
    rest: Prompt
    """What is left behind the cached prefix."""
    lookups: Sequence[Lookup]
    """One for each of the rest's spans."""
    history: Move
    """The KV that the prompt's conversation has computed at other positions."""
    reused: int
    """How many tokens of the segments and the history are not computed."""
    recompute: Recompute | None
    """The blend to run. None stands for exact prefill of the rest."""
    blended_with: BlendPlan | None
    """The selector and the ratio that the report gives, and that approximate KV is kept with. It decides no work.

    It is also set without `recompute`, if the cached prefix was blended or the ratio left no token to reuse.
    """
    rows: int
    """How many tokens go through the model."""
    reason: Reason
    preload: Sequence[Lookup] = ()
    """Segments to bring into memory meanwhile, since only the disk's speed stands in the way of a blend."""

    @property
    def hits(self) -> list[Lookup]:
        """The segments whose stored KV is read."""
        return [lookup for lookup in self.lookups if lookup.stored] if self.reused else []

    @property
    def snapshots(self) -> set[int]:
        """Where later prompts are likely to part from this one, and so recurrent layers leave their states.

        That is where one already has, where the question begins, and where the messages end, since a template may
        write the answer otherwise in the next turn. A blend's state suits only its own question.
        """
        prompt = self.prompt
        places = {self.known.branch, len(prompt.tokens) - prompt.header}
        if self.recompute:
            places = {at for at in places if not self.rest.prefix < at <= prompt.tail_start}
            places.add(self.rest.prefix)
        elif prompt.spans or prompt.history:
            places.add(max(len(prompt.context), prompt.history.stop))
        elif prompt.preamble >= SHORTEST_SAVED_PREFIX:
            places.add(prompt.preamble)
        return {at for at in places if at > self.known.tokens}


def stored_positions(lookups: Sequence[Lookup]) -> Iterator[int]:
    return (at for lookup in lookups for at in lookup.stored)
