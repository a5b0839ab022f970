"""Lets separators share their KV.

The line breaks between passages have no stored KV, and among many short passages they would be a third of a blend's
rows. Their KV differs little from one passage to the next, but it drifts along the prompt, so only neighbours share it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from torch import Tensor

from blender.prompt import Lookup, Prompt

_MOST_TOKENS = 3  # of a separator
_GROUP = 4  # so many separators in a row have the KV of their middle one
_BESIDE = 4  # a separator is computed if it is beside so many recomputed tokens, as of a whole passage


@dataclass(frozen=True)
class SharedSeparators:
    """Each of the `targets` is not computed, and takes the KV of its source. Both are positions."""

    sources: list[int] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)


def share_separators(prompt: Prompt, hits: Sequence[Lookup], fresh: Tensor, chosen: Tensor) -> SharedSeparators:
    """fresh, chosen: [prompt tokens], true for the tokens without KV, and for those that are recomputed."""
    is_fresh = fresh.tolist()
    is_chosen = chosen.tolist()
    by_tokens = defaultdict[tuple[int, ...], list[range]](list)
    for before, after in pairwise(hits):
        gap = range(before.stored[-1] + 1, after.stored[0])
        if not 0 < len(gap) <= _MOST_TOKENS or not all(is_fresh[gap.start : gap.stop]):
            continue
        if all(is_chosen[gap.start - _BESIDE : gap.start]) or all(is_chosen[gap.stop : gap.stop + _BESIDE]):
            continue
        by_tokens[prompt.tokens[gap.start : gap.stop]].append(gap)
    shared = SharedSeparators()
    for gaps in by_tokens.values():
        for first in range(0, len(gaps), _GROUP):
            group = gaps[first : first + _GROUP]
            source = group.pop(len(group) // 2)
            for gap in group:
                shared.sources.extend(source)
                shared.targets.extend(gap)
    return shared
