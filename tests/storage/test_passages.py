import math
import random
import sqlite3
from collections import Counter
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from storage.catalog.catalog import Catalog, SegmentRow
from storage.document import Document, Passage
from storage.search.anchors import SURE_RUN, anchors_of
from tests.support import synthetic
from tests.support.synthetic import on_disk

LONG = "The harbour office opens at six and closes when the last ferry has been tied up for the night."


@pytest.fixture
def catalog(tmp_path):
    with closing(Catalog(tmp_path)) as catalog:
        yield catalog


def put(catalog, texts, tenant="t", collection="c"):
    entries = [(Document(text, str(n)), [SegmentRow(text, 1, f"{tenant}{text}")]) for n, text in enumerate(texts)]
    return catalog.put(tenant, collection, entries)


def search(catalog, text, count=10):
    return [hit.text for hit in synthetic.search(catalog, text, count)]


PRINTED = st.characters(categories=["L", "N", "S"])


@given(st.lists(st.text(max_size=99), min_size=4, max_size=4), st.text(PRINTED, min_size=SURE_RUN, max_size=SURE_RUN))
def test_texts_with_a_long_enough_run_in_common_share_an_anchor(around, run):
    one, other = ({h for h, _ in anchors_of(f"{before} {run}{after}")} for before, after in (around[:2], around[2:]))
    assert one & other


def test_ranking_is_bm25_over_the_collection_alone(catalog):
    chance, words = random.Random(0), [f"w{n}" for n in range(30)]
    texts = [" ".join(chance.choices(words, range(30, 0, -1), k=chance.randint(3, 40))) for _ in range(60)]
    put(catalog, texts)
    put(catalog, ["w29 w28"] * 200, tenant="other")
    put(catalog, ["w29 w1"] * 200, collection="other")
    counts = [Counter(text.split()) for text in texts]
    mean = sum(count.total() for count in counts) / len(counts)

    def score(text):
        own, total = Counter(text.split()), 0
        for word in ("w1", "w15", "w28", "w29"):
            having = sum(word in count for count in counts)
            rarity = math.log(1 + (len(counts) - having + 0.5) / (having + 0.5))
            total += rarity * own[word] * 2.2 / (own[word] + 1.2 * (0.25 + 0.75 * own.total() / mean))
        return total

    assert search(catalog, "W1, w15; w28 w29?") == sorted(texts, key=score, reverse=True)[:10]


@pytest.mark.parametrize(
    ("stored", "asked"),
    [
        ("Le café crème", "CAFE?"),
        ("A naive resume", "re\u0301sume\u0301"),
        ("Straße in Łódź", "strasse"),
        ("Straße in Łódź", "lodz"),
        ("渡轮每天早上六点出发。", "渡轮几点出发"),
        ("フェリーは毎朝出発します", "\uff8c\uff6a\uff98\uff70の時間"),
        ("여객선은 아침에 출발합니다", "여객선이 언제"),
        ("GPU服务器", "gpu"),
        ("नौका सुबह चलती है", "नौका कब"),
    ],
)
def test_search_sees_through_case_accents_and_unspaced_scripts(catalog, stored, asked):
    put(catalog, ["Something else", "天气很好", "नक", stored])
    assert search(catalog, asked)[0] == stored


@pytest.mark.parametrize(
    "text",
    ids=len,
    argvalues=["", "?!", '"', "* OR NOT", "%", "' OR 1=1 --", "\0", "x " * 50_000, "\u0301" * 10**6 + "\u0316" * 10**6],
)
def test_a_question_is_never_syntax(catalog, text):
    put(catalog, ["plain words"])
    assert search(catalog, text) == []


def test_replacing_and_deleting_leave_no_index_rows(catalog, tmp_path):
    put(catalog, [LONG])
    put(catalog, [LONG.upper()[::-1]])
    assert search(catalog, "harbour") == []
    assert catalog.delete("t", "c", "0")
    with closing(sqlite3.connect(tmp_path / "catalog.sqlite")) as connection:
        for table in ("documents", "segments", "passages", "anchors", "postings"):
            assert connection.execute(f"SELECT count(*) FROM {table}").fetchone() == (0,)


def test_learned_kv_goes_least_lately_used_first_and_a_document_takes_its_own_over(catalog):
    for key in ("a", "b", "c", f"t{LONG}"):
        catalog.disk.write(key, b"kv")
        catalog.learned.add("t", 1, Passage(key + LONG), 1, key, 10, 0)
    catalog.learned.touch(["a"])
    put(catalog, [LONG])
    for size, left in ((20, {"a", "c"}), (0, set())):
        catalog.learned.trim(size)
        assert on_disk(catalog.disk.root).keys() == {f"t{LONG}", *left}
    assert catalog.passages.anchored([1], [anchor for anchor, _ in anchors_of(LONG)]) == []


def test_kv_learned_for_a_document_goes_with_it(catalog):
    put(catalog, [LONG])
    for key, text in (("salted", LONG), ("stale", "An older text.")):
        catalog.disk.write(key, b"kv")
        catalog.learned.add("t", 1, Passage(text, "0", "c"), 1, key, 10, 0)
    catalog.learned.trim(100)
    assert on_disk(catalog.disk.root).keys() == {"salted"}
    catalog.delete("t", "c", "0")
    assert not on_disk(catalog.disk.root)
