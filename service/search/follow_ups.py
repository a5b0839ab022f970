"""What to search for in a conversation, whose last question may not name its subject."""

import re
from collections.abc import Sequence

_REFERS_BACK = re.compile(
    r"^\W*(and|but|also|what about|how about)\b|\b(it|its|this|these|those|they|them|their|he|him|his|she|her|same)\b"
    r"|\b(that|there|then|one)\W*$|\b(is|was|does|did|do|can|will|would) that\b",
    re.IGNORECASE,
)
_FEW_WORDS, _LONGEST_FOLLOW_UP = 3, 200  # words; characters
_TURNS_BACK = 3
_LESSER_WEIGHT = 0.25
_ENDS_READ = 1024  # characters at each end of a long text


def search_texts(questions: Sequence[str]) -> list[tuple[str, float]]:
    """Texts and their weights: the last question alone, and behind the ones before it.

    A question that seems to refer back counts mostly with them, and any other mostly by itself.
    """
    *earlier, last = map(_ends, questions[-_TURNS_BACK - 1 :])
    if not earlier:
        return [(last, 1)]
    subject = max((index for index, text in enumerate(earlier) if not _refers_back(text)), default=0)
    together = "\n".join([*earlier[subject:], last])
    return [(together, 1), (last, _LESSER_WEIGHT)] if _refers_back(last) else [(last, 1), (together, _LESSER_WEIGHT)]


def _refers_back(text: str) -> bool:
    few = len(text.split()) <= _FEW_WORDS and len(text) <= 8 * _FEW_WORDS
    return few or (len(text) <= _LONGEST_FOLLOW_UP and bool(_REFERS_BACK.search(text)))


def _ends(text: str) -> str:
    return text if len(text) <= 2 * _ENDS_READ else f"{text[:_ENDS_READ]} {text[-_ENDS_READ:]}"
