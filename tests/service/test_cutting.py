"""Segments follow a text's structure."""

import random
from itertools import accumulate

import pytest

from blender.tokenizer.tokenizer import Tokenizer
from service.prompts import cutting
from service.prompts.cutting import cut
from storage.document import Document
from storage.outline import locate, own_title
from tests.support.rig import DOCUMENTS

WORDS = " ".join(document.text for document in DOCUMENTS).split()
LIMIT = 128


@pytest.fixture(scope="module")
def tokenizer(llama):
    return Tokenizer(llama)


def parts(chance):
    def words(most):
        return " ".join(chance.choices(WORDS, k=chance.randint(1, most)))

    makers = {
        "heading": lambda: f"{'#' * chance.randint(1, 3)} {words(4)}",
        "underlined": lambda: f"Part {words(3)}\n=====",
        "prose": lambda: f"{words(90)}.",
        "code": lambda: "```\n" + "\n\n".join(f"# {words(3)}" for _ in range(chance.randint(1, 16))) + "\n```",
        "table": lambda: "\n".join(f"| {words(2)} | {words(2)} |" for _ in range(chance.randint(2, 14))),
    }
    return [(kind, makers[kind]()) for kind in [*chance.choices(list(makers), [2, 1, 4, 2, 2], k=30), "prose"]]


@pytest.mark.parametrize("seed", range(25))
def test_no_segment_ends_on_a_heading_or_cuts_a_block_that_fits(tokenizer, seed):
    made = parts(random.Random(seed))
    text, at, heading = "\n\n".join(part for _, part in made), 0, None
    segments = list(cut(text, tokenizer, LIMIT))
    assert "".join("".join(text[s.start : s.end] for s in segments).split()) == "".join(text.split())
    assert max(len(segment.tokens) for segment in segments) <= LIMIT + 4
    places, lead = list(locate(Document(text), (text[s.start : s.end] for s in segments))), None
    for kind, part in made:
        within = [segment.end for segment in segments if at < segment.end <= at + len(part)]
        if kind in ("heading", "underlined"):
            heading, lead = part.partition("\n")[0].lstrip("# "), at if lead is None else lead
            assert not within
        else:
            if (
                kind != "prose"
                and len(tokenizer.encode(text[at if lead is None else lead : at + len(part)]).ids) < LIMIT
            ):
                assert within in ([], [at + len(part)])
            begun = (place for place in places if (at if lead is None else lead) <= place.start < at + len(part))
            assert all(place.heading == heading for place in begun)
            lead = None
        at += len(part) + 2


@pytest.mark.parametrize("gap", ["\n", "\n\n"])
@pytest.mark.parametrize(
    "form", ["limit_{} (integer)", "**Rule {}.**", "Table {}. Fares in summer.", "Is boat {} late?", "It says of {}:"]
)
def test_no_segment_ends_on_a_line_that_introduces_the_next(tokenizer, form, gap):
    chance, words = random.Random(0), [word for word in WORDS if word.isalpha()]
    lines = [line for n in range(40) for line in (form.format(n), f"{' '.join(chance.choices(words, k=16))}.")]
    text = gap.join(lines)
    segments = [text[one.start : one.end].splitlines() for one in cut(text, tokenizer, LIMIT)]
    assert len(segments) > 8
    assert all(own[0] in lines[::2] and own[-1] in lines[1::2] for own in segments)


def test_short_lines_in_a_row_are_still_cut_at_their_ends(tokenizer):
    lines = [f"berth {number} is free" for number in range(200)]
    text = "\n".join(lines)
    assert [line for one in cut(text, tokenizer, LIMIT) for line in text[one.start : one.end].split("\n")] == lines


def test_stored_cuts_give_the_segments_that_were_cut_there(tokenizer):
    segments = list(cut(text := "\n\n".join(document.text for document in DOCUMENTS), tokenizer, LIMIT))
    assert list(cutting.cut_at(text, tokenizer, [(one.start, one.end) for one in segments])) == segments


def test_a_page_starts_a_segment_and_takes_the_heading_before_it(tokenizer):
    text = "One.\n\n# Two\n\nMore.\n\nThree."
    document = Document(text, title="Title", page_starts=(0, text.index("More"), text.index("Three")))
    texts = [document.body[s.start : s.end] for s in cut(document.body, tokenizer, LIMIT, document.page_starts_in_body)]
    assert texts == ["Title\nOne.", "# Two\n\nMore.", "Three."]
    assert [(place.page, place.heading) for place in locate(document, texts)] == [(1, None), (2, "Two"), (3, "Two")]


def segments_of_pages(tokenizer, pages, source=None):
    text = "\n\n".join(pages)
    starts = list(accumulate((len(page) + 2 for page in pages[:-1]), initial=0))
    return [text[one.start : one.end] for one in cut(text, tokenizer, LIMIT, starts, source=source)]


@pytest.mark.parametrize("footer", ["", "\n\n{}", "\n\nHarbour rules, 2026.\n\nPage {} of 2"])
@pytest.mark.parametrize(
    "lead", ["Table 2. Fares in\nsummer.", "## Fares\n\nTable 2: Summer", "## Fares", "Summer fares", "They\nare:"]
)
def test_a_page_takes_the_lines_that_introduce_it(tokenizer, lead, footer):
    first, second = f"{lead}{footer.format(1)}", f"| North | 12 |\n| South | 9 |{footer.format(2)}"
    assert segments_of_pages(tokenizer, [f"One.\n\n{first}", second]) == ["One.", f"{first}\n\n{second}"]


@pytest.mark.parametrize(
    ("pages", "source"),
    [
        (["One.\n\nPage 1", "Two."], None),
        (["One.\n\nHarbour rules", "Two.\n\nHarbour rules"], None),
        (["One.\n\nA paragraph that\ngoes on", "over the page."], None),
        (["One.\n\nFigure 1. The pier", "Two."], None),
        (["One.\n\n| a | b |\n| 1 | 2 |\n\nTable 1. Fares", "Two."], None),
        (["One.\n\nAna Ruiz", "# Two\n\nMore."], None),
        (["Harbour rules", "Two."], None),
        (["One.\n\nAny questions?", "Two."], "talk.pptx"),
    ],
)
def test_a_page_keeps_an_ending_that_introduces_nothing(tokenizer, pages, source):
    assert segments_of_pages(tokenizer, pages, source) == pages


@pytest.mark.parametrize(
    ("text", "title"),
    [
        ("---\ntitle: 'Leave'\n---\n# Other", "Leave"),
        ("---\ntags: a\n---\n\n# Leave #\r\nText", "Leave"),
        ("=====\nLeave\n=====\nText", "Leave"),
        ("```\n# comment\n```", None),
        ("#hashtag", None),
    ],
)
def test_a_texts_own_title(text, title):
    assert own_title(Document(text)) == title


@pytest.mark.parametrize("text", [" ".join(WORDS * 9), "語🚢 é\n\n" * 900, "x" * 5000 + " " * 5000], ids=len)
def test_tokenising_in_parts_gives_the_tokens_of_the_whole(tokenizer, monkeypatch, text):
    monkeypatch.setattr("blender.tokenizer.tokenizer._PART_CHARACTERS", 1500)
    parts, whole = list(tokenizer.encode_in_parts(text)), tokenizer.encode(text)
    assert len(parts) > 2
    assert [pair for part in parts for pair in zip(part.ids, part.ranges, strict=True)] == list(
        zip(whole.ids, whole.ranges, strict=True)
    )


def test_a_title_is_not_taken_for_a_heading_when_front_matter_follows_it():
    document = Document("---\ntitle: Fares\n---\nAll fares.\n\n# Cars\n\nA car is 20.", title="Fares")
    places = list(locate(document, parts := document.body.split("\n\n", 1)))
    assert [(place.start, place.heading) for place in places] == [(0, None), (len(parts[0]) + 2, "Cars")]
