"""What a passage is said to be about, and the dates that it is found by."""

import pytest

from storage.document import Document
from storage.outline import locate, own_title
from storage.search.terms import exact_terms, terms_of
from storage.subjects import label_of


def subjects(document, separator="\n\n\n"):
    return [place.subject for place in locate(document, document.body.split(separator))]


def test_a_subject_has_the_title_and_the_headings_that_are_still_open():
    text = "# Boats\n\n\n## Engine\n\n### Oil\nA\n\n\nB\n\n\n## Hull\nC\n\n\nBuoys\n=====\nD"
    paths = ["Boats", "Fleet\nBoats\nEngine\nOil", "Fleet\nBoats\nEngine\nOil", "Fleet\nBoats\nHull", "Fleet\nBuoys"]
    assert subjects(Document(text, title="Fleet")) == paths


def test_a_method_lies_under_its_class():
    code = Document("class Boat:\n    x = 1\n\n\n    def sail(self):\n        pass", "boat.py", source="/src/boat.py")
    assert subjects(code)[1] == "boat.py\nclass Boat\ndef sail(self)"


@pytest.mark.parametrize(
    ("document", "subject"),
    [
        (Document("Text.", "a/larch/terms.txt", source="/home/ann/a/larch/terms.txt"), "larch/terms"),
        (Document("Text.", "chunk 7", source="/home/ann/larch.pdf"), "larch"),
        (Document("# Terms", "larch.md"), "larch\nTerms"),
        (Document("# Larch terms", "larch.md"), "Larch terms"),
        (Document("Text.", "9f86d081884c7d65"), None),
        (Document("Text.", "rows.jsonl#1", source="/rows.jsonl"), None),
    ],
)
def test_a_file_is_named_unless_its_title_says_as_much(document, subject):
    assert subjects(document) == [subject]


@pytest.mark.parametrize(
    ("document", "title"),
    [
        (Document("# Sheet1\n\n| a |", source="fares.xlsx"), None),
        (Document("# Scope\n\nAll.\n\n## Staff\n\n# Terms", source="a.docx"), None),
        (Document("# Introduction\n\nAll.", source="a.docx"), None),
        (Document("# Leave\n\n## Scope\n\nAll.", source="a.docx"), "Leave"),
        (Document("# 1\n\nPage 1 of 9\n\nTides", source="a.pdf", page_starts=(0,)), "Tides"),
    ],
)
def test_a_sheets_name_a_number_or_a_mere_first_heading_is_no_title(document, title):
    assert own_title(document) == title


def test_a_label_is_one_short_line_with_both_ends_of_the_path():
    text = "".join(f"{'#' * level} Part {level} {'of many words ' * 17}\n" for level in range(1, 7)) + "A\n\n\nB"
    label = label_of(subjects(Document(text, title=f"Two\nlines {'x' * 9000} v2"))[1], "B")
    assert [part[:6] for part in label.split(" > ")] == ["Two li", "Part 1", "Part 6"]
    assert "v2 > " in label
    assert len(label) < 250


@pytest.mark.parametrize(
    "spelling",
    [
        *("2026-03-04", "2026-03-04T10:00:00Z", "2026/3/4", "20260304", "4.3.2026", "04.03.26", "04/03/2026", "3/4/26"),
        *("4 March 2026", "4th of March, 2026", "March 4, 2026", "Mar. 4th 2026", "04-Mar-26", "4MAR2026"),
        *("4. März 2026", "4 de marzo de 2026", "4 mars 2026", "4 марта 2026", "2026年3月4日", "2026년 3월 4일"),
    ],
)
def test_a_date_is_the_same_in_each_spelling(spelling):
    (term,) = exact_terms("2026-03-04")
    assert term in terms_of(f"Signed on {spelling}.")
    assert term in exact_terms(spelling)
    assert not exact_terms("14 March 2026, 4 March 2025, 4 May 2026") & set(terms_of(spelling))


@pytest.mark.parametrize("text", ["v2.1.10", "10.01.02.33", "4 marches", "short- and long-term", "a-b", "1+1", "#4"])
def test_other_figures_and_hyphens_are_no_dates_or_signs(text):
    assert not exact_terms(text)
