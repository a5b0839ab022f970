"""A large document is indexed and removed a few passages at a time, and nobody sees it half done."""

import gc
import random
import sys
from contextlib import closing, contextmanager
from itertools import pairwise
from unittest.mock import Mock

import pytest
import sqlalchemy as sa

from storage.catalog import texts as stored_texts
from storage.catalog.catalog import Catalog, SegmentRow
from storage.db.schema import anchors, documents, passages, postings
from storage.document import Document
from storage.errors import StoreFullError
from storage.keys import Scope, place_of
from storage.search import indexing
from storage.search.anchors import anchors_of
from tests.support.synthetic import put_job, search

COUNT = 100


def entry(word):
    texts = [
        f"Passage {n} tells of the {word}, and of what became of its {n * n} passengers at sea." for n in range(COUNT)
    ]
    return Document(" ".join(texts), "large"), [SegmentRow(text, 20, f"{word}{n}") for n, text in enumerate(texts)]


@pytest.fixture
def catalog(tmp_path, monkeypatch):
    monkeypatch.setattr(indexing, "MOST_A_TURN", 16)
    with closing(Catalog(tmp_path)) as opened:
        yield opened


def rows(catalog):
    with catalog.database.transaction() as connection:
        return [connection.scalar(sa.select(sa.func.count()).select_from(t)) for t in (passages, anchors, postings)]


def seen(catalog):
    """How many passages of each version retrieval finds, and whether matching finds the first."""
    found = []
    for word in ("ferry", "trawler"):
        text = entry(word)[1][0].text
        matched = catalog.passages.anchored([place_of("t")], [anchor for anchor, _ in anchors_of(text)])
        assert all(passage.document_id == "large" for _, passage, _ in matched)
        found.append(len(search(catalog, word, 2 * COUNT)))
    return tuple(found)


def test_the_lock_is_held_for_few_passages_at_a_time_and_searches_see_whole_versions(catalog, monkeypatch):
    writing, counts, views = catalog.database.writing, [0], set()

    @contextmanager
    def watched():
        with writing() as connection:
            yield connection
        counts.append(rows(catalog)[0])
        views.add(seen(catalog))

    monkeypatch.setattr(catalog.database, "writing", watched)
    catalog.put("t", "c", [entry("ferry")])
    catalog.put("t", "c", [entry("trawler")])
    assert catalog.delete("t", "c", "large")
    assert max(abs(after - before) for before, after in pairwise(counts)) <= 16
    assert (views, rows(catalog)) == ({(0, 0), (COUNT, 0), (0, COUNT)}, [0, 0, 0])


def test_passages_that_another_process_clears_away_meanwhile_are_indexed_again(catalog, monkeypatch):
    add_hidden = indexing.add_hidden

    def interrupted(database, *given):
        add_hidden(database, *given)
        catalog._hidden.remove(given[2][:5])

    monkeypatch.setattr(indexing, "add_hidden", interrupted)
    catalog.put("t", "c", [entry("ferry")])
    assert (seen(catalog), rows(catalog)[0]) == ((COUNT, 0), COUNT)
    assert catalog.has("t", "c", *entry("ferry"))


@pytest.mark.parametrize("after_crash", [False, True])
def test_text_that_a_delete_could_not_remove_stays_hidden_and_goes_later(catalog, tmp_path, after_crash):
    def full(*_):
        raise StoreFullError

    catalog.put("t", "c", [entry("ferry")])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(indexing.HiddenPassages, "_remove", full)
        assert catalog.delete("t", "c", "large")
    assert (seen(catalog), rows(catalog)[0]) == ((0, 0), COUNT)
    with closing(Catalog(tmp_path)) as other:
        (other if after_crash else catalog).tidy(after_crash=after_crash)
    assert rows(catalog) == [0, 0, 0]
    assert not any(b"passengers at sea" in path.read_bytes() for path in tmp_path.glob("catalog*"))


def test_a_running_server_clears_away_what_a_killed_delete_left_but_not_at_once(catalog, tmp_path, monkeypatch):
    catalog.put("t", "c", [entry("ferry")])
    with closing(Catalog(tmp_path)) as killed, pytest.MonkeyPatch.context() as patch:
        patch.setattr(indexing.HiddenPassages, "_remove", Mock())
        killed.delete("t", "c", "large")
    left = []
    for now in (0, 500, 601):
        monkeypatch.setattr(indexing, "time", Mock(monotonic=Mock(return_value=now)))
        catalog.tidy()
        left.append(rows(catalog)[0])
    assert left == [COUNT, COUNT, 0]


def test_a_servers_delete_hides_a_large_document_at_once_and_clears_it_afterwards(catalog, tmp_path):
    catalog.put("t", "c", [entry("ferry")])
    catalog.cleared_at_once = COUNT // 2
    assert catalog.delete("t", "c", "large")
    catalog.tidy()
    assert (seen(catalog), catalog.collections("t"), rows(catalog)[0]) == ((0, 0), {}, COUNT)
    assert sum(iter(catalog.clear_more, False)) == -(-COUNT // 16)
    assert rows(catalog) == [0, 0, 0]
    assert not any(b"passengers at sea" in path.read_bytes() for path in tmp_path.glob("catalog*"))


def test_tenants_jobs_take_turns(catalog):
    for tenant, count in (("a", 3), ("b", 2)):
        put_job(catalog, Scope(tenant), "c", [Document("Text.", str(n)) for n in range(count)])
    order = []
    while step := catalog.jobs.start_step():
        order.append(step.scope.tenant + step.document)
        catalog.jobs.finish_step(step, None)
    assert order == ["a0", "b0", "a1", "b1", "a2"]


def odd_text(chance, least, most):
    return "".join(chance.choices("ab \n\0\1é\u201d\N{SHIP}", k=chance.randint(least, most)))


def test_a_stored_text_is_compared_and_searched_across_its_pieces(catalog, monkeypatch):
    monkeypatch.setattr(stored_texts, "_PIECE", 7)
    chance = random.Random(0)
    for _ in range(40):
        document = Document(text := odd_text(chance, 1, 40), "d", odd_text(chance, 0, 6) or None)
        put_job(catalog, Scope(), "c", [document])
        with catalog.database.transaction() as connection:
            number = connection.scalar(sa.select(documents.c.number))
            others = (text, text[:-1], f"{text}a", f"{text[:-1]}z", f"z{text[1:]}")
            assert [stored_texts.has_text(connection, number, other) for other in others] == [True, *[False] * 4]
            assert not stored_texts.has_text(connection, number + 1, text)
            pieces = list(stored_texts.body_in_pieces(connection, number, 5))
        assert all(piece in document.body for piece in pieces)
        assert all(any(document.body[at : at + 5] in piece for piece in pieces) for at in range(len(document.body)))


def test_the_catalog_keeps_no_hold_on_a_text_that_it_has_been_given(catalog):
    for word in ("ferry", "trawler"):  # it is added, and then replaced
        document, segments = entry(word)
        references = sys.getrefcount(document.text)
        put_job(catalog, Scope("t"), "c", [document])
        catalog.complete("t", "c", document, segments)
        catalog.put("t", "c", [(document, segments)])
        gc.collect()
        after = sys.getrefcount(document.text)
        assert after == references
