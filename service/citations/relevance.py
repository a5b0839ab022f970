"""A second look at what a search has found, for a request that requires sources."""

from collections.abc import Sequence

from blender.method.needs import Rank
from storage.document import Passage

_UNRELATED = -9.5  # the default cross-encoder's logit
_MOST_READ = 8


def may_answer(rank: Rank, question: str, passages: Sequence[Passage]) -> bool:
    """A search takes shared words for a shared subject, as "parent" and "policy" in a database's manual.

    They are read best first, so most questions cost one. What the model cannot read may answer.
    """
    for passage in passages[:_MOST_READ]:
        logits = rank(question, ["\n".join(filter(None, [passage.label, passage.context, passage.text]))])
        if logits is None or logits[0] > _UNRELATED:
            return True
    return False
