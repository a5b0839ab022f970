"""Picks the passages that a question needs recomputed whole.

Stored KV knows nothing of the other passages. Where they share their wording, only that knowledge ties a figure to its
record, so attention over stored KV cannot tell them apart. A record's name can, and so can the question's meaning. A
rare word alone cannot, since it may stand in the wrong record by chance.
"""

import math
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import pairwise

from blender.method.rare_words import RareWords
from blender.method.records import Decode, NameIndex, Record, find_records, labelled, passage_texts
from blender.method.titles import referred_to
from blender.prompt import Needs, Prompt

_PART_TOKENS = 256  # a longer passage that resembles no other is taken in parts
_MOST_REFERRED = 2  # ordinary passages that are taken for their titles alone
_CLOSE = 2.0  # in the cross-encoder's logits. A passage that is so close to the best may be meant as well.
_MOST_CLOSE = 3
_FAR = 3.5  # a record that is so far below what a question is about is beside the point
# Words that turn a question towards the records that it does not name or describe, in a sentence that asks.
_ABOUT_THE_REST = re.compile(
    r"(?:\b(?:than|same|others?|else|except|besides|rest|not|never|without)|n['\u2019]t)\b[^.?\n]{0,200}\?",
    re.IGNORECASE,
)

Rank = Callable[[str, Sequence[str]], Sequence[float] | None]
"""Each text's logit for a question. None if the model cannot read them."""


def find_needs(prompt: Prompt, decode: Decode, rank: Rank | None = None) -> Needs:
    """The look-alikes that the question may be about, and then the ordinary passages that have its rare words.

    Last come the ordinary passages that those or the question refer to, since an answer often takes that second step.
    """
    if not prompt.spans:
        return Needs()
    answer_start = len(prompt.tokens) - prompt.header
    question = decode([prompt.tokens[at] for at in prompt.question() if at < answer_start])
    passages = passage_texts(prompt, decode)
    labels = {span.positions: span.label for span in prompt.spans}
    records = find_records(passages, labels)

    in_records = {passage for record in records for passage in record.passages}
    unlabelled: dict[range, str] = {}
    part_texts: dict[range, str] = {}
    openings: dict[range, str] = {}  # each passage's whole text, by its first part
    for passage, text in passages.items():
        if passage in in_records:
            continue
        for part in _parts(passage):
            unlabelled[part] = passages.get(part) or decode(prompt.tokens[part.start : part.stop])
            part_texts[part] = labelled(labels[passage], unlabelled[part])
            if part.start == passage.start:
                openings[part] = labelled(labels[passage], text)
    record_texts = {record.passages[0]: record.text for record in records}  # a record goes by its first passage

    words = RareWords(question, part_texts | record_texts)
    ordinary = {part: part_texts[part] for part in words.covering(part_texts)}
    leading = words.leading(record_texts)
    mentioned = [record for record in records if record.passages[0] in leading]
    chosen = _choose_records(question, records, mentioned, ordinary, rank) if records else []
    look_alikes = [passage for record in chosen for passage in record.passages]
    referring = [unlabelled[part] for part in ordinary]  # a label names what its passage is in, and refers to nothing
    referred = [part for part in referred_to([question, *referring], openings) if part not in ordinary]
    return Needs(passages=(*look_alikes, *ordinary, *referred[:_MOST_REFERRED]), alike=bool(chosen))


def _parts(passage: range) -> Iterator[range]:
    """As few as can be, of equal length."""
    count = math.ceil(len(passage) / _PART_TOKENS)
    for number in range(count):
        start = number * len(passage) // count
        stop = (number + 1) * len(passage) // count
        yield passage[start:stop]


def _choose_records(
    question: str,
    records: Sequence[Record],
    mentioned: Sequence[Record],
    ordinary: Mapping[range, str],
    rank: Rank | None,
) -> list[Record]:
    """All of them, unless a name or the question's meaning singles some out.

    `mentioned` have the question's rare words, and so have the `ordinary` passages.
    """
    index = NameIndex(records)
    names = index.names_in(question)
    if len(names) < 2 and _ABOUT_THE_REST.search(question):
        return list(records)
    named: list[Record] = []
    if names:
        named = [record for record in records if names & (record.names | index.names_in(record.text))]
    unnamed = [record for record in records if record not in named]
    ranking = _ranking(question, unnamed, ordinary, rank)
    described = ranking.described(mentioned) if ranking else None
    if not named and described is None:
        return list(records)
    chosen = [*named, *(described or ())]
    if chosen:
        chosen += mentioned
    chosen = _with_neighbours(chosen + _named_in(ordinary.values(), index), records)
    # To join two records, a model has to tell both from their look-alikes. With only the two fresh, it often cannot.
    referred = _referred_to(chosen, index).difference(named)
    if referred and (ranking is None or ranking.may_be_about(referred, chosen)):
        return list(records)
    return chosen


@dataclass(frozen=True)
class _Ranking:
    """The cross-encoder's logits, for the records that the question does not name and for some ordinary passages."""

    records: Mapping[Record, float]
    ordinary: Sequence[float]

    def described(self, mentioned: Sequence[Record]) -> list[Record] | None:
        """Those that the question may describe, the likeliest first. None if its meaning singles none out."""
        ranked = sorted(self.records, key=self.records.__getitem__, reverse=True)
        best = self.records[ranked[0]]
        if any(logit >= best + _FAR for logit in self.ordinary):
            return []
        described = [record for record in ranked if self.records[record] >= best - _CLOSE]
        if len(described) > _MOST_CLOSE or 2 * len(described) > len(ranked):
            return None
        # A stray word misleads the cross-encoder too. The record that is meant then leads those without that word.
        unmentioned = [record for record in ranked if record not in mentioned]
        return [*described, *ranked[:2], *unmentioned[:1]]

    def may_be_about(self, referred: Set[Record], chosen: Sequence[Record]) -> bool:
        """Whether the question may ask for something in the referred records, rather than in the chosen ones."""
        forms = {record.form for record in chosen}
        by_form = [[logit for record, logit in self.records.items() if record.form == form] for form in forms]
        usual = max((statistics.median(logits) for logits in by_form if logits), default=-math.inf)
        return any(self.records[record] > usual - _FAR for record in referred)


def _ranking(
    question: str, records: Sequence[Record], ordinary: Mapping[range, str], rank: Rank | None
) -> _Ranking | None:
    if rank is None or not records:
        return None
    logits = rank(question, [*(record.particulars for record in records), *ordinary.values()])
    if logits is None:
        return None
    count = len(records)
    return _Ranking(records=dict(zip(records, logits[:count], strict=True)), ordinary=logits[count:])


def _with_neighbours(chosen: Sequence[Record], records: Sequence[Record]) -> list[Record]:
    """Where a list of records was cut at any place, one may have its name and its figures in different passages."""
    found = list(chosen)
    for first, second in pairwise(records):
        if first.is_cut and (first in chosen or second in chosen):
            found += [first, second]
    return list(dict.fromkeys(found))


def _named_in(texts: Iterable[str], index: NameIndex) -> list[Record]:
    """The records whose names stand in these texts."""
    return [record for text in texts for name in sorted(index.names_in(text)) for record in index.records[name]]


def _referred_to(chosen: Sequence[Record], index: NameIndex) -> set[Record]:
    """The records whose names they have beside their own, those whose names these have, and so on."""
    found: set[Record] = set()
    waiting = list(chosen)
    while waiting:
        record = waiting.pop()
        for name in index.names_in(record.text) - record.names:
            new = set(index.records[name]) - found
            found |= new
            waiting += new
    return found
