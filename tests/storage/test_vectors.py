"""What an edit does to vectors, and how passages without them are ranked."""

from contextlib import closing

import numpy as np
import pytest

from storage.catalog.catalog import Catalog, SegmentRow
from storage.document import Document
from storage.search.retrieval import Extent, Wording, search
from storage.search.vectors import Vectors

AXES = np.eye(16, dtype="f4")


@pytest.fixture
def catalog(tmp_path):
    with closing(Catalog(tmp_path)) as catalog:
        yield catalog


def put(catalog, name, *passages):
    rows = [SegmentRow(f"{text}\n\n", 1, text) for text in passages]
    catalog.put("t", "edited", [(Document("".join(row.text for row in rows), name), rows)])


def waiting(index, count=100):
    return [one.whole.strip() for one in index.backlog(count).values()]


def embed(index, vectors):
    """Gives the waiting passages these, in order."""
    index.add({number: np.atleast_2d(own) for number, own in zip(index.backlog(100), vectors, strict=True)})


def found(catalog, index, text, vector):
    hits, _ = search(catalog.database, index, Extent("t", ["edited"]), [Wording(text, vector)], 20)
    return [one.hit.text.strip() for one in hits]


def check_edits(catalog):
    models = [Vectors(catalog.database, model, 16) for model in (1, 2)]
    put(catalog, "a", "# Ferries", "Fares.", "Times.", "Pets.")
    for index in models:
        embed(index, [AXES[0], AXES[1], AXES[2], AXES[3:5]])
    put(catalog, "a", "# Ferries", "Bicycles.", "Fares.", "New times.", "Pets.", "Fares.")
    for index in models:
        assert {text.splitlines()[-1] for text in waiting(index)} == {"Bicycles.", "New times."}
        assert found(catalog, index, None, AXES[1])[:2] == ["Fares.", "Fares."]
        assert found(catalog, index, None, AXES[4])[0] == "Pets."
        assert "Times." not in found(catalog, index, None, AXES[2])
    put(catalog, "a", "# Trains", "Fares.")  # a passage is embedded with its heading
    assert [index.count_backlog() for index in models] == [2, 2]
    catalog.delete("t", "edited", "a")
    with catalog.database.transaction() as connection:
        assert connection.exec_driver_sql("SELECT * FROM vectors WHERE model IN (1, 2)").all() == []


def test_an_edit_keeps_the_vectors_of_the_passages_that_it_leaves_alone(catalog):
    check_edits(catalog)


def test_an_edit_does_not_wait_behind_a_long_backlog(catalog):
    index = Vectors(catalog.database, 1, 16)
    put(catalog, "corpus", *(f"Old {n}." for n in range(9)))
    assert waiting(index, 3) == ["Old 0.", "Old 1.", "Old 2."]
    put(catalog, "note", "One.", "Two.", "Three.")
    assert waiting(index, 3) == ["Three.", "Two.", "Old 0."]
    assert len(waiting(index)) == 12


@pytest.mark.parametrize(
    "question", ["zebra crossing", "could my elderly zebra perhaps come along on the overnight sailing to Orkney"]
)
def test_a_passage_without_a_vector_is_not_outranked_by_unrelated_ones(catalog, question):
    index = Vectors(catalog.database, 1, 16)
    put(catalog, "others", *(f"The invoice of week {n} is due." for n in range(10)))
    embed(index, AXES[1:11] + 0.1 * AXES[0])
    put(catalog, "new", "A zebra needs a ticket for each crossing.")
    assert found(catalog, index, question, AXES[0])[0] == "A zebra needs a ticket for each crossing."


def test_a_passage_without_a_vector_does_not_displace_a_near_one_by_a_chance_word(catalog):
    index = Vectors(catalog.database, 1, 16)
    put(catalog, "others", "Dogs ride free.", "Invoices are due.")
    embed(index, [AXES[0], AXES[1]])
    put(catalog, "new", "The office is shut.", "Bring a pencil.")
    ranked = found(catalog, index, "may I bring the little puppy aboard tomorrow evening", AXES[0])
    assert ranked == ["Dogs ride free.", "Bring a pencil.", "Invoices are due.", "The office is shut."]
