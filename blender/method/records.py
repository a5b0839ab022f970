"""Finds the passages that look alike, and reads them as records: each with a name, and with words of its own.

All of it goes by what the passages share, so it holds in any language.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import TypeVar

import regex

from blender.prompt import Prompt
from storage.search.terms import UNSPACED, stem, words_of

_ALIKE = 0.3  # the share of a passage's phrases that one other must have too
_ROWS = 8  # so many lines of one form make a table
_REPEATED = 0.15  # of its own phrases, for a passage to hold more than one record
_SHORT_NAME = 2  # characters. Such a name counts only behind the word before it, as in "Plan B".

_LETTERS = rf"[[\p{{L}}\p{{M}}]--[{UNSPACED}]]"
_PHRASE_WORDS = regex.compile(rf"{_LETTERS}+|\S|\n", regex.VERSION1)
_WORDS = regex.compile(rf"(?:{_LETTERS}|\d+(?:[.,:]\d+)*)+|\S|\n", regex.VERSION1)
_NUMBERS = regex.compile(r"\d+(?:[.,:]\d+)*")
_SENTENCE_ENDS = regex.compile(r"(?<=[.!?;])\s+|\n")

T = TypeVar("T")
Decode = Callable[[Sequence[int]], str]
Phrase = tuple[str, str, str]
Name = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Record:
    """A passage that looks like others, with the passages that continue it."""

    form: int
    """Records that share their wording have the same number."""
    passages: tuple[range, ...]
    text: str
    """With its passages' labels."""
    names: frozenset[Name]
    """What first fills a blank in its form, as "Cedar" does in "Lease of Cedar House". A list has several.

    What sets its label apart from the others' is a name too.
    """
    particulars: str
    """Its sentences, less those that most records of its form have too."""
    is_cut: bool
    """Whether it is a part of a list that was cut at any place, and so may go on in the next."""


@dataclass(frozen=True, eq=False)
class _Passage:
    positions: range
    text: str
    phrases: set[Phrase]
    label: str

    def resembles(self, other: "_Passage") -> bool:
        return len(self.phrases & other.phrases) > _ALIKE * min(len(self.phrases), len(other.phrases))


def passage_texts(prompt: Prompt, decode: Decode) -> dict[range, str]:
    """By their positions, in the prompt's order. Of a passage that stands there twice, only the last copy counts."""
    texts = {span.positions: decode(prompt.tokens[span.positions.start : span.positions.stop]) for span in prompt.spans}
    last_copies = {(span.label, texts[span.positions]): span.positions for span in prompt.spans}
    kept = set(last_copies.values())
    return {positions: text for positions, text in texts.items() if positions in kept}


def labelled(label: str, text: str) -> str:
    return f"{label}\n{text}" if label else text


def find_records(texts: Mapping[range, str], labels: Mapping[range, str] | None = None) -> list[Record]:
    """`texts` are as `passage_texts` gives them. A shared label makes no look-alikes. The records keep their order."""
    labels = labels or {}
    passages = [
        _Passage(positions=positions, text=text, phrases=_phrases(text), label=labels.get(positions, ""))
        for positions, text in texts.items()
    ]
    forms = _by_form(_looking_alike(passages))
    form_of = {passage: number for number, form in enumerate(forms) for passage in form}
    # A form is the rest of another if each of its passages stands right behind one of another form.
    behind_another = {
        passage
        for before, passage in pairwise(passages)
        if before in form_of and form_of[before] != form_of.get(passage)
    }
    opening_forms = [form for form in forms if not behind_another.issuperset(form)]
    # Each passage of an opening form starts a record, and the other look-alikes continue the last that was started.
    by_first = {passage: [passage] for form in opening_forms for passage in form}
    current: list[_Passage] = []
    for passage in passages:
        if passage in by_first:
            current = by_first[passage]
        elif passage in form_of:
            current.append(passage)
    records = []
    for number, form in enumerate(opening_forms):
        records += _records_of(number, [by_first[first] for first in form])
    return sorted(records, key=lambda record: record.passages[0].start)


class NameIndex:
    """Finds the records' names in a text."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.records = defaultdict[Name, list[Record]](list)
        """Those that have each name."""
        self._lengths = defaultdict[str, set[int]](set)  # of the names that begin with each word
        for record in records:
            for name in record.names:
                self.records[name].append(record)
                self._lengths[name[0]].add(len(name))

    def names_in(self, text: str) -> set[Name]:
        words = [_folded(word) for word in _WORDS.findall(text)]
        runs = (tuple(words[at : at + size]) for at, word in enumerate(words) for size in self._lengths.get(word, ()))
        return {run for run in runs if run in self.records}


def _phrases(text: str) -> set[Phrase]:
    """Runs of three words or marks, with all numbers made the same."""
    words = _PHRASE_WORDS.findall(_without_figures(text))
    return set(zip(words, words[1:], words[2:], strict=False))


def _repeats_itself(text: str) -> bool:
    runs = len(_PHRASE_WORDS.findall(_without_figures(text))) - 2
    return len(_phrases(text)) < (1 - _REPEATED) * runs


def _without_figures(text: str) -> str:
    return _NUMBERS.sub("0", text.casefold())


def _looking_alike(passages: Sequence[_Passage]) -> list[_Passage]:
    """Those that share much of their wording with one other, and tables.

    A story's passages share names and turns of speech, but each a few with many, and not most with one.
    """
    counts = Counter(chain.from_iterable(passage.phrases for passage in passages))
    shared = {phrase for phrase, count in counts.items() if count > 1}

    def has_look_alike(passage: _Passage) -> bool:
        enough = _ALIKE * len(passage.phrases)
        if len(passage.phrases & shared) <= enough:  # spares most passages the comparison with each other one
            return False
        return any(len(passage.phrases & other.phrases) > enough for other in passages if other is not passage)

    return [passage for passage in passages if has_look_alike(passage) or _rows_of(passage.text)]


def _rows_of(text: str) -> list[str]:
    """Its lines that look alike, if it is a table of figures or a log."""
    with_figures = [line for line in text.splitlines() if _NUMBERS.search(line)]
    if len(with_figures) < _ROWS:
        return []
    lines = [(line, _phrases(line)) for line in with_figures]
    counts = Counter(chain.from_iterable(phrases for _, phrases in lines))
    repeated = {phrase for phrase, count in counts.items() if count >= _ROWS}
    rows = [line for line, phrases in lines if len(phrases & repeated) > len(phrases) / 2]
    return rows if len(rows) >= max(_ROWS, _ALIKE * text.count("\n")) else []


def _by_form(passages: Iterable[_Passage]) -> list[list[_Passage]]:
    """Groups them. Each joins the first group whose first passage it resembles."""
    forms: list[list[_Passage]] = []
    for passage in passages:
        form = next((form for form in forms if passage.resembles(form[0])), None)
        if form is None:
            forms.append([passage])
        else:
            form.append(passage)
    return forms


def _records_of(number: int, form: Sequence[Sequence[_Passage]]) -> list[Record]:
    """Reads the records of the form with this number. Each is given as its passages."""
    texts = ["\n".join(passage.text.strip() for passage in passages) for passages in form]
    sentences = [_SENTENCE_ENDS.split(text) for text in texts]
    usual_sentences = _usual(sentences)
    endings = [tuple(_PHRASE_WORDS.findall(_without_figures(text))[-2:]) for text in texts]
    usual_endings = _usual([[ending] for ending in endings])
    text_names = _names(texts)
    label_names = _label_names([passages[0].label for passages in form])
    records = []
    for at, passages in enumerate(form):
        text = texts[at]
        rows = _rows_of(text)
        particulars = [sentence for sentence in sentences[at] if sentence not in usual_sentences]
        label = "\n".join(dict.fromkeys(passage.label for passage in passages if passage.label))
        names = chain.from_iterable(_names(rows)) if rows else text_names[at]
        record = Record(
            form=number,
            passages=tuple(passage.positions for passage in passages),
            text=labelled(label, text),
            names=frozenset([*names, *label_names[passages[0].label]]),
            particulars=labelled(label, " ".join(particulars) or text),
            is_cut=endings[at] not in usual_endings and not rows and _repeats_itself(text),
        )
        records.append(record)
    return records


def _label_names(labels: Sequence[str]) -> dict[str, set[Name]]:
    """What sets each label apart. File names, titles and headings are each compared among themselves.

    A file's name seldom has its capitals, so each name also counts with them.
    """
    paths = {label: label.split(" > ") if label else [] for label in labels}
    found: dict[str, set[Name]] = {label: set() for label in labels}
    for depth in range(max(map(len, paths.values()))):
        parts = {label: path[depth] for label, path in paths.items() if depth < len(path)}
        distinct = list(dict.fromkeys(parts.values()))
        names = dict(zip(distinct, _names(distinct), strict=True))
        for label, part in parts.items():
            found[label].update(names[part])
            found[label].update(tuple(map(str.capitalize, name)) for name in names[part] if name[0].isalpha())
    return found


def _usual(collections: Sequence[Iterable[T]]) -> set[T]:
    """What more than half of them have."""
    counts = Counter(chain.from_iterable(map(set, collections)))
    return {item for item, count in counts.items() if 2 * count > len(collections)}


def _names(texts: Sequence[str]) -> list[list[Name]]:
    """Each text's first name is where it first leaves the usual wording. Any others stand between the same words."""
    split = [["\n", *_WORDS.findall(text), "\n"] for text in texts]
    usual_words = _usual(split)
    usual_in_place = _usual([enumerate(words) for words in split])
    names = []
    for words in split:
        start = next((at for at, word in enumerate(words) if (at, word) not in usual_in_place), len(words) - 1)
        stop = next((at for at in range(start + 1, len(words)) if words[at] in usual_words), len(words) - 1)
        neighbours = (words[start - 1], words[stop])
        blanks = [range(start, stop)]
        for blank in _blanks(words, usual_words):
            if (words[blank.start - 1], words[blank.stop]) == neighbours:
                blanks.append(blank)
        names.append([_name(words, blank) for blank in blanks if blank])
    return names


def _blanks(words: Sequence[str], usual_words: Set[str]) -> list[range]:
    """The runs of other words between usual ones."""
    usual = [at for at, word in enumerate(words) if word in usual_words]
    return [range(before + 1, after) for before, after in pairwise(usual) if after > before + 1]


def _name(words: Sequence[str], blank: range) -> Name:
    is_short = len(blank) == 1 and len(words[blank.start]) <= _SHORT_NAME
    start = blank.start - 1 if is_short else blank.start
    return tuple(map(_folded, words[start : blank.stop]))


def _folded(word: str) -> str:
    """Its stem, with its capital: "church" does not name Church House."""
    if _NUMBERS.search(word):
        return word.casefold()
    bare = " ".join(map(stem, words_of(word))) or word
    return bare.capitalize() if word[0].isupper() else bare
