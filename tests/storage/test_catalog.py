import sqlite3
from contextlib import closing

import pytest

from storage.catalog.catalog import Catalog, SegmentRow
from storage.document import Document
from storage.errors import StoreError
from tests.support.synthetic import on_disk


def entry(name, text, *keys):
    return Document(text, name), [SegmentRow(text, 1, key) for key in keys]


def test_a_document_comes_back_whole_and_only_to_its_tenant_and_collection(tmp_path):
    document = Document("naïve\0 '; DROP TABLE documents;--", "../a/b", "T", {"page": [1, None]}, "c")
    with closing(Catalog(tmp_path / "a?b#c")) as catalog:
        catalog.put("t", "c", [(document, [])])
    with closing(Catalog(tmp_path / "a?b#c")) as catalog:
        assert catalog.get("t", "c", ["../a/b", "other"]) == {"../a/b": document}
        assert catalog.get("u", "c", ["../a/b"]) == catalog.get("t", "d", ["../a/b"]) == {}


def test_replacing_a_text_frees_just_the_files_that_nothing_else_uses(tmp_path):
    with closing(Catalog(tmp_path)) as catalog:
        for key in ("kept", "shared", "old", "salted"):
            catalog.disk.write(key, b"kv")
        catalog.put("t", "c", [entry("a", "1", "kept", "shared", "old"), entry("b", "2", "shared")])
        catalog.put("t", "c", [entry("a", "1", "salted")])
        assert len(on_disk(tmp_path)) == 4
        catalog.put("t", "c", [entry("a", "3", "kept", "new")])
        assert on_disk(tmp_path).keys() == {"kept", "shared"}


def test_a_call_that_fails_midway_changes_nothing(tmp_path):
    with closing(Catalog(tmp_path)) as catalog:
        catalog.put("t", "c", [entry("a", "first")])
        with pytest.raises(StoreError):
            catalog.put("t", "c", [entry("a", "second"), entry(None, "no id")])
        assert catalog.get("t", "c", ["a", "b"]) == {"a": Document("first", "a", collection="c")}


@pytest.mark.parametrize("change", ["store_format SET version = 99", "alembic_version SET version_num = 99"])
def test_a_store_from_a_newer_version_is_refused_untouched(tmp_path, change):
    Catalog(tmp_path).close()
    with closing(sqlite3.connect(tmp_path / "catalog.sqlite")) as connection, connection:
        connection.execute("CREATE TABLE alembic_version AS SELECT 5 AS version_num")  # as a migration leaves it
        connection.execute(f"UPDATE {change}")
    before = (tmp_path / "catalog.sqlite").read_bytes()
    with pytest.raises(StoreError, match="format 99"):
        Catalog(tmp_path)
    assert (tmp_path / "catalog.sqlite").read_bytes() == before


def test_a_file_in_the_stores_place_or_a_garbled_catalog_is_named(tmp_path):
    (tmp_path / "catalog.sqlite").write_text("not a database " * 100)
    with pytest.raises(StoreError, match="not a database"):
        Catalog(tmp_path)
    with pytest.raises(StoreError, match="cannot be opened"):
        Catalog(tmp_path / "catalog.sqlite")
