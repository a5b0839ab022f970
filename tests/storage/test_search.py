"""Filters, vectors and large collections, against plain Python."""

import operator
import random
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from storage.catalog.catalog import Catalog, SegmentRow
from storage.catalog.reindexing import reindex
from storage.catalog.view import View
from storage.db.schema import attributes
from storage.document import Document
from storage.errors import StoreError
from storage.keys import Scope, place_of
from storage.search import keywords, retrieval, vectors
from storage.search.bounds import UNBOUNDED, parse_bounds, spell_bounds
from storage.search.candidates import Candidates
from storage.search.filters import FilterError, parse_filter
from storage.search.filters import passes as passes_unstored
from tests.support.synthetic import search

FIELDS = ["a", "b", "x') OR 1=1 --", '$"%']
SCALARS = [
    None,
    True,
    False,
    0,
    1,
    1.0,
    -2.5,
    2024,
    2**60,
    2**60 + 1,
    "",
    "1",
    "a",
    "a\0b",
    "é",
    "z" * 5000,
    "' OR ''='",
]
ORDERINGS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
_chance = random.Random(0)
METADATA = [
    {name: _chance.choice([*SCALARS, _chance.sample(SCALARS, 3)]) for name in _chance.sample(FIELDS, 3)}
    for _ in range(40)
]

scalars = st.sampled_from(SCALARS)
comparisons = st.one_of(
    scalars,
    st.fixed_dictionaries({"$ne": scalars}),
    st.fixed_dictionaries({"$in": st.lists(scalars, max_size=3)}),
    st.dictionaries(
        st.sampled_from(list(ORDERINGS)), st.sampled_from([-3, 0, 1.0, 2**60, float("inf"), "", "a"]), min_size=1
    ),
)
ids = st.sampled_from(["", "1", "17", "3", "3\0", "é"])
id_comparisons = st.one_of(
    ids,
    st.fixed_dictionaries({"$in": st.lists(ids, max_size=3)}),
    st.dictionaries(st.sampled_from(["$ne", *ORDERINGS]), ids, min_size=1, max_size=2),
)
filters = st.recursive(
    st.dictionaries(st.sampled_from(FIELDS[:3]), comparisons, max_size=2)
    | st.fixed_dictionaries({"$id": id_comparisons}),
    lambda inner: st.dictionaries(st.sampled_from(["$and", "$or"]), st.lists(inner, min_size=1, max_size=3)),
    max_leaves=4,
)


def passes(metadata, wanted):
    def kind(value):
        return float if type(value) is int else type(value)

    def holds(values, name, other):
        if name in ("$ne", "$in"):
            return any(holds(values, "$eq", one) for one in (other if name == "$in" else [other])) == (name == "$in")
        return any(kind(one) is kind(other) and ORDERINGS.get(name, operator.eq)(one, other) for one in values)

    def condition(name, value):
        if name in ("$and", "$or"):
            return (all if name == "$and" else any)(passes(metadata, inner) for inner in value)
        values = own if isinstance(own := metadata.get(name, []), list) else [own]
        return all(holds(values, *pair) for pair in (value if isinstance(value, dict) else {"$eq": value}).items())

    return all(condition(*pair) for pair in wanted.items())


def put(catalog, texts, metadata, tenant="t"):
    documents = [
        Document(text, str(n), metadata=own) for n, (text, own) in enumerate(zip(texts, metadata, strict=True))
    ]
    return catalog.put(tenant, "c", [(one, [SegmentRow(one.text, 1, "k")]) for one in documents])


@pytest.fixture(scope="module")
def described(tmp_path_factory):
    with closing(Catalog(tmp_path_factory.mktemp("store"))) as catalog:
        for tenant in ("t", "other"):
            put(catalog, ["word"] * len(METADATA), METADATA, tenant)
        yield catalog


@pytest.fixture
def catalog(tmp_path):
    with closing(Catalog(tmp_path)) as catalog:
        yield catalog


@given(filters)
def test_a_filter_lets_through_what_python_does(described, wanted):
    found = search(described, "word", 100, wanted=parse_filter(wanted))
    expected = [str(n) for n, own in enumerate(METADATA) if passes(own | {"$id": str(n)}, wanted)]
    assert [hit.document_id for hit in found] == expected
    unstored = [Document("", str(n), metadata=own | {"$id": "1"}) for n, own in enumerate(METADATA)]
    assert [one.id for one in unstored if passes_unstored(parse_filter(wanted), one)] == expected


@pytest.mark.parametrize("postings_read", [30_000, 100])
def test_passages_outside_a_keys_filter_do_not_change_its_scores(catalog, monkeypatch, postings_read):
    monkeypatch.setattr(keywords, "_POSTINGS_READ", postings_read)
    chance, words = random.Random(0), ["ferry", "harbour", "anchor", "ticket", "cabin", "storm"]
    texts = [" ".join(chance.choices(words, k=chance.randint(1, 9))) for _ in range(12)]
    put(catalog, texts, [{"team": "ops"}] * 12, "bare")
    put(catalog, texts + ["zebracode storm cabin ferry"] * 80, [{"team": "ops"}] * 12 + [{}] * 80, "full")
    bounds = parse_bounds(spell_bounds(None, {"team": "ops"}))

    def found(tenant, bounds):
        with catalog.database.snapshot() as connection:
            candidates = Candidates.of(connection, tenant, ["c"], None, bounds=bounds)
            matches = keywords.by_keywords(connection, candidates, "zebracode storm ferry ticket", 50)
        return [number - min(matches.numbers) for number in matches.numbers], round(matches.share, 9)

    assert found("full", bounds) == found("bare", UNBOUNDED)


def check_cells(catalog):
    cells = {"a": "2024", "b": "987", "c": "-1.50", "d": "02024", "e": "1.2E+11", "f": "2024 AD"}
    documents = [Document("word", name, metadata={"n": cell}, source="t.csv") for name, cell in cells.items()]
    documents.append(Document("word", "typed", metadata={"n": "2024"}, source="t.jsonl"))
    documents.append(Document("word", "old.csv#1", metadata={"n": "5"}))
    catalog.put("t", "c", [(one, [SegmentRow(one.text, 1, "k")]) for one in documents])

    def found(wanted):
        return sorted(hit.document_id for hit in search(catalog, "word", 100, wanted=parse_filter(wanted)))

    def check():
        assert found({"n": 2024}) == ["a"]
        assert found({"n": "2024"}) == ["a", "typed"]
        assert found({"n": {"$gte": 1000}}) == ["a", "e"]
        assert found({"n": {"$in": [-1.5, 5]}}) == ["c", "old.csv#1"]
        assert found({"n": {"$ne": 2024}, "$id": {"$lt": "c"}}) == ["b"]

    check()
    with catalog.database.writing() as connection:
        connection.execute(attributes.delete().where(attributes.c.value.startswith("n")))  # as format 5 had them
        reindex(connection, 5)
    check()


def test_a_tables_cells_are_compared_as_numbers_and_as_strings(catalog):
    check_cells(catalog)


@pytest.mark.parametrize(
    "wanted",
    [{"a": [1]}, {"a": {"b": 1}}, {"a": {"$in": 1}}, {"a": {"$gt": None}}, {"$not": {}}, {"$or": []}, {"$or": [1]},
     {"a" * 600: 1}, {"$id": 1}, {"$id": {"$in": [None]}},
     {"$or": [{"a": 1}] * 300}, {"a": {"$in": [1] * 10_001}}],
)  # fmt: skip
def test_a_malformed_filter_is_refused(wanted):
    with pytest.raises(FilterError):
        parse_filter(wanted)


def test_a_filter_follows_new_metadata_and_reaches_into_objects(catalog):
    for year, count in ((2023, 0), (2025, 1)):
        put(catalog, ["word"], [{"issued": {"year": year}}])
        assert len(search(catalog, "word", wanted=parse_filter({"issued.year": {"$gte": 2024}}))) == count


def check_vectors(catalog, monkeypatch):
    """With a shortlist that is a tenth of the vectors."""
    monkeypatch.setattr(vectors, "_SHORTLIST", 8)
    chance, index = np.random.default_rng(0), vectors.Vectors(catalog.database, 7, 60)
    numbers = put(catalog, ["text"] * 600, [{"n": n} for n in range(600)])
    assert index.is_behind([place_of("t", "c")])
    centres = chance.normal(size=(20, 60))
    own = (centres[np.arange(600) % 20, None] + 0.5 * chance.normal(size=(600, 3, 60))).astype("f4")
    own /= np.linalg.norm(own, axis=-1, keepdims=True)
    assert list(index.backlog(5)) == numbers[:5]
    index.add(dict(zip(numbers, own, strict=True)))
    assert not index.backlog(5)
    for low, query in [(0, own[3, 1]), (300, own[3, 1]), (590, own[3, 1])]:
        wanted, wordings = parse_filter({"n": {"$gte": low}}), [retrieval.Wording(None, query)]
        extent = retrieval.Extent("t", ["c"], wanted if low else None)
        found, _ = retrieval.search(catalog.database, index, extent, wordings, 5)
        cosines = (own @ query).max(1)
        assert cosines[[int(one.hit.document_id) for one in found]] == pytest.approx(
            np.sort(cosines[low:])[::-1][:5], abs=0.005
        )
    assert not retrieval.search(catalog.database, index, retrieval.Extent("other", ["c"]), wordings, 5)[0]
    return index


class JoiningUpToAZeroByte:
    """`group_concat` as SQLite had it before 3.37."""

    def __init__(self):
        self.parts, self.separator = [], b","

    def step(self, value, separator=","):
        self.parts.append(value if isinstance(value, bytes) else str(value).encode())
        self.separator = separator.encode()

    def finalize(self):
        joined = self.separator.join(self.parts).partition(b"\0")[0]
        return joined.decode() if joined.isascii() else joined


@pytest.fixture
def old_sqlite(monkeypatch):
    """Stands in for 3.27, which also takes only 999 parameters unless it is built otherwise."""
    connect = sqlite3.connect

    def connect_as_then(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)
        connection.create_aggregate("group_concat", 2, JoiningUpToAZeroByte)
        return connection

    monkeypatch.setattr(sqlite3.dbapi2, "connect", connect_as_then)
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 27, 0))


def test_the_oldest_sqlite_searches_by_vector_and_takes_long_lists(old_sqlite, catalog, monkeypatch):
    index = check_vectors(catalog, monkeypatch)
    ids = [str(n) for n in range(1, 2000)]
    for extent in [
        retrieval.Extent("t", ["c"], excluded=ids),
        retrieval.Extent("t", ["c"], parse_filter({"n": {"$in": list(range(-2000, 1))}})),
        retrieval.Extent("t", ["c"], parse_filter({"$id": {"$in": [*(f"x{one}" for one in ids), "0"]}})),
    ]:
        (found,), _ = retrieval.search(catalog.database, index, extent, [retrieval.Wording("text")], 5)
        assert found.hit.document_id == "0"
    assert len(catalog.get("t", "c", ids)) == len(catalog.sizes("t", "c", ids)) == 599
    assert len(View(catalog, Scope("t")).existing("c", ids)) == 599
    assert catalog.put_with_tables(Scope("t"), "c", [], ids).removed == 0
    catalog.learned.touch(ids)


def test_a_sqlite_without_the_json_functions_is_refused_at_once(tmp_path, monkeypatch):
    bare = Mock(**{"execute.side_effect": sqlite3.OperationalError("no such table: json_each")})
    monkeypatch.setattr(sqlite3, "connect", lambda name: bare)
    with pytest.raises(StoreError, match="JSON functions"):
        Catalog(tmp_path)


def test_vector_search_finds_the_nearest_by_any_window_after_the_filter(catalog, monkeypatch):
    assert check_vectors(catalog, monkeypatch).signs.name == "a scan"


def test_common_terms_that_are_not_read_whole_still_order_the_best(catalog, monkeypatch):
    chance, words = random.Random(0), [f"w{n}" for n in range(12)]
    put(catalog, [" ".join(chance.choices(words, [40] * 8 + [1] * 4, k=30)) for _ in range(400)], [{}] * 400)
    exact = search(catalog, " ".join(words))
    monkeypatch.setattr(keywords, "_POSTINGS_READ", 300)
    assert search(catalog, " ".join(words)) == exact


def test_words_match_by_their_stems_and_across_a_hyphen_at_a_lines_end(catalog):
    put(catalog, ["Logging is off.", "Ask for reim-\nbursement.", "Other."], [{}] * 3)
    assert [[hit.document_id for hit in search(catalog, text)] for text in ("logs", "reimbursements")] == [["0"], ["1"]]


def check_one_snapshot(catalog, monkeypatch):
    def put(text, owner):
        catalog.put("t", "versions", [(Document(text, "note", metadata={"owner": owner}), [SegmentRow(text, 1, text)])])

    def rewriting(*arguments):
        with ThreadPoolExecutor(1) as other:
            other.submit(put, "A ferry note.", "bob").result()
            other.submit(put, "A ferry secret.", "bob").result()
        return keywords.by_keywords(*arguments)

    put("A ferry note.", "ann")
    monkeypatch.setattr(retrieval, "by_keywords", rewriting)
    wordings, wanted = [retrieval.Wording("ferry")], parse_filter({"owner": "ann"})
    (found,), _ = retrieval.search(catalog.database, None, retrieval.Extent("t", ["versions"], wanted), wordings, 8)
    assert (found.hit.text, found.hit.metadata) == ("A ferry note.", {"owner": "ann"})


def test_a_search_sees_one_version_of_a_document_that_is_being_rewritten(tmp_path, monkeypatch):
    with closing(Catalog(tmp_path)) as catalog:
        check_one_snapshot(catalog, monkeypatch)


@pytest.mark.parametrize(
    ("right", "wrong", "query"),
    [
        ("Firmware v2.1.4 is out.", "Firmware 4.1.2, 1 or 2 is out.", "firmware 2.1.4"),
        ("See clause 12.3.", "See clause 3.12.", "clause 12.3"),
        ("It cost 1,250,000.", "It cost 250,100 or 1.", "1250000"),
        ("It cost 1250000.", "It cost 250,100 or 1.", "1.250.000,00"),
        ("It cost 1\u202f250\u202f000,50.", "It cost 1 250 000.", "1,250,000.50"),
        ("Ticket TKT-8364.", "Ticket 8364 of TKT.", "tkt8364"),
        ("Ben has blood group AB\u2212.", "Ana has AB+, AB+.", "AB-"),
        ("Ana has blood group AB+.", "AB- or AB.", "AB+"),
        ("Theo writes C#/.NET at work.", "C, C++.", "C#"),
        ("Mona writes C++17 at work.", "C, C#.", "c++"),
        ("Ravi writes C for the firmware.", "C#, C++.", "C"),
        ("Disney+ is out.", "Nothing is out.", "Disney"),
        ("Minutes of 2026-03-04.", "Minutes of 4 June 2026, and of 5 March.", "minutes of 4 March 2026"),
        ("Minutes of 2026-03-04.", "Minutes of 4 June 2026, and of March 2025.", "March 2026"),
        ("Minutes of 2026-03-04.", "Minutes of 4 June 2026, and of 5 March.", "March 4th"),
        ("Die Häuser sind aus Holz.", "Die Boote sind aus Holz.", "Haus"),
        ("Les bateaux partent à midi.", "Les trains partent à midi.", "bateau"),
        ("Los barcos salen de la isla.", "Los trenes salen de la isla.", "¿Y el barco?"),
        ("Новый паром у причала.", "Старый катер у причала.", "новые паромы"),
        ("لا يسمح بدخول الأطفال", "لا يسمح بدخول السيارات", "أطفال"),
    ],
)
def test_identifiers_match_whole_and_other_languages_by_their_stems(catalog, right, wrong, query):
    texts = {"wrong": wrong, "right": right}
    catalog.put("t", "c", [(Document(text, name), [SegmentRow(text, 1, "")]) for name, text in texts.items()])
    assert search(catalog, query)[0].document_id == "right"
    catalog.delete_collection("t", "c")
    with catalog.database.transaction() as connection:
        assert connection.exec_driver_sql("SELECT * FROM postings").all() == []


@pytest.mark.parametrize(("barred", "tag"), [(3, "3"), (True, "true")])
def test_a_key_that_is_barred_from_a_value_is_barred_from_the_tag_that_spells_it(barred, tag):
    wanted = parse_bounds(spell_bounds(None, {"level": {"$ne": barred}})).filter
    passing = [passes_unstored(wanted, Document("x", "a", metadata={"level": level})) for level in (barred, tag, "4")]
    assert passing == [False, False, True]
