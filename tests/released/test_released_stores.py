"""Stores that released versions wrote, and the tiny model that they were written with. Never rewrite one.

This fails if a change to the files, the catalog, its indexes, the keys, the cutting or the lead-in would lose
what users stored.
"""

import shutil
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from storage.catalog import upkeep
from storage.catalog.catalog import Catalog
from storage.db import migrations
from storage.db.schema import tables
from tests.support.servers import chat, serving, sources

RELEASES = sorted(Path(__file__).parent.glob("format-*"))
LEARNED = "A notice that the server learned: the evening boat leaves from the north pier."


def texts(answer):
    return [segment["text"] for segment in answer.json()["blend"]["segments"]]


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_released_store_opens_whole(release, tmp_path):
    store = shutil.copytree(release / "store", tmp_path / "store")
    with serving(str(RELEASES[0] / "model"), store) as client:
        blend = {"mode": "blend", "explain": True}
        answer = chat(client, f"{LEARNED}\n\nWhen?", documents=[{"id": "long"}, {"id": "short"}], blend=blend)
        pasted = chat(client, client.get("/v1/documents/long").json()["text"], blend=blend)
        retrieved = chat(client, "cafe", retrieve={}, blend=blend)
    assert sources(answer) == ["disk"] * len(list(store.glob("segments/*/*")))
    assert texts(answer)[-2:] == ["Café\nThe soup is smoked haddock.", LEARNED]
    assert len(texts(pasted)) == len(texts(answer)) - 2
    assert texts(retrieved) == ["Café\nThe soup is smoked haddock."]


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_migrating_gives_todays_tables_and_counts_the_files(release, tmp_path):
    store = shutil.copytree(release / "store", tmp_path / "store")
    with closing(Catalog(store)) as catalog, catalog.database.transaction() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables) == []
        assert upkeep.stats(catalog, None)["kv_bytes"] == sum(
            path.stat().st_size for path in store.glob("segments/*/*")
        )
        assert not list(upkeep.verify(catalog, None, iter))


def test_a_migration_that_fails_midway_is_undone_and_the_next_sets_no_cap(tmp_path, monkeypatch):
    store, migrate = shutil.copytree(RELEASES[0] / "store", tmp_path / "store"), migrations.migrate
    with monkeypatch.context() as patch:
        patch.setattr(migrations, "migrate", lambda *arguments: [migrate(*arguments), 1 / 0])
        with pytest.raises(ZeroDivisionError):
            Catalog(store)
    with closing(Catalog(store)) as catalog:
        assert catalog.settings().max_size is None
