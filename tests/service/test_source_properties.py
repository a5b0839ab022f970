"""Random syncs, uploads and deletes from several sources into one collection, on a real server."""

import json
import random
import shutil
from collections import Counter
from contextlib import closing
from itertools import count
from pathlib import Path

import pytest

from blender.settings import ModelSettings
from service.client import Client
from service.ingestion.batch.local import LocalTarget
from service.ingestion.batch.remote import RemoteTarget
from service.ingestion.batch.settings import SyncSettings
from service.ingestion.batch.sync import Sync
from service.ingestion.readers import confined
from service.ingestion.uploads import UploadReader
from storage.catalog.catalog import Catalog
from storage.keys import Scope
from tests.support.servers import serving

FILES = ["index.md", "sub/install.md", "license.md", "a.csv", "b.csv"]
ROWS = ["1", "2", "3", "4", "5", "6"]
SHARED = "The same everywhere."


@pytest.fixture(scope="module")
def server(llama, tmp_path_factory):
    async def read_here(_, task):
        """A process for each upload would take most of the time."""
        task = json.loads(task)
        Path(task["result"]).write_text("\n".join(map(json.dumps, confined._results(task))))

    store = tmp_path_factory.mktemp("store")
    with pytest.MonkeyPatch.context() as patch, serving(llama, store, "--no-learn") as client:
        patch.setattr(UploadReader, "_run", read_here)
        client.store = store
        yield client


class World:
    """It keeps its own record of who stored each id, and checks the store against that after each step."""

    def __init__(self, seed, folder, server, targets):
        self.random, self.folder, self.server, self.targets = random.Random(seed), folder, server, targets
        self.collection, self.numbers, self.seen = str(seed), count(), Counter()
        self.paths = {name: folder / name / "docs" for name in ("one", "two", "wiki")}
        self.files = {name: {} for name in self.paths}
        self.owners, self.texts = {}, {}

    def content(self, file, rows):
        """The file's bytes, and its documents."""
        if file.endswith(".md"):
            text = SHARED if file == "license.md" else f"Version {next(self.numbers)}."
            return text, {file: text}
        texts = {name: f"Version {next(self.numbers)}." for name in rows}
        if not texts or self.random.random() < 0.15:
            return "size,price\n1,2", {file: "| size | price |\n| 1 | 2 |"}
        return "\n".join(["id,text", *map(",".join, texts.items())]), texts

    def edit(self, name):
        files, file = self.files[name], self.random.choice(FILES)
        files.pop(file, None)
        choice = self.random.random()
        if choice < 0.1:
            files[file] = "", {}
        elif choice < 0.75:
            free = [row for row in ROWS if not any(row in texts for _, texts in files.values())]
            files[file] = self.content(file, self.random.sample(free, min(len(free), self.random.randint(1, 3))))

    def sync(self):
        name, prune = self.random.choice(list(self.paths)), self.random.random() < 0.6
        for _ in range(self.random.randint(1, 4)):
            self.edit(name)
        files = {} if self.random.random() < 0.1 else self.files[name]  # as if unmounted
        shutil.rmtree(self.paths[name], ignore_errors=True)
        if name == "wiki":
            self.paths[name] = self.folder / f"checkout-{next(self.numbers)}" / "docs"
        (self.paths[name] / "sub").mkdir(parents=True)
        for file, (content, _) in files.items():
            (self.paths[name] / file).write_text(content)

        settings = SyncSettings([self.paths[name]], source=name if name == "wiki" else None, prune=prune, kv=False)
        sync = Sync(self.random.choice(self.targets), settings, lambda _: None)
        done = sync.run(sync.files_to_read())
        offered = {id: text for _, texts in files.values() for id, text in texts.items()}
        gone = self.check(name, offered)
        assert sorted(done.pruned_ids) == sorted(gone)
        if not files:
            assert not gone
        elif not done.errors:
            assert offered.items() <= self.texts.items()
            assert not prune or {id for id, owner in self.owners.items() if owner == name} <= offered.keys()
        else:
            assert any(self.owners.get(id, name) != name for id in offered)
        self.seen.update({"pruned": len(gone), "refused sync": len(done.errors), "synced": done.stored})

    def upload(self):
        file, source = self.random.choice(FILES), self.random.choice([None, None, "crm"])
        content, offered = self.content(file, self.random.sample(ROWS, self.random.randint(1, 2)))
        form = {"collection": self.collection, "kv": "false", "wait": self.random.choice(["true", "false"])}
        form |= {"source": source} if source else {}
        owner = f"upload of {source or file}"
        is_taken = any(self.owners.get(id, owner) != owner for id in offered)
        answer = self.server.post("/v1/documents/upload", data=form, files={"file": (file, content)})
        if is_taken:
            assert answer.json()["error"]["code"] == "id_taken"
            self.check("nobody", {})
        else:
            assert len(self.check(owner, offered)) == answer.json()["removed"]
            assert offered.items() <= self.texts.items()
        self.seen["refused upload" if is_taken else "uploaded"] += 1

    def write_by_id(self):
        id, text = self.random.choice(FILES + ROWS), f"Version {next(self.numbers)}."
        document = {"id": id, "text": text, "source": "a client's own/a.csv"}
        body = {"collection": self.collection, "documents": [document], "kv": False}
        self.server.post("/v1/documents", json=body).raise_for_status()
        self.owners[id], self.texts[id] = "the API", text
        self.check("nobody", {})

    def delete_by_id(self):
        for id in self.random.sample(FILES + ROWS, 3):
            deleted = self.server.delete(f"/v1/documents/{id}", params={"collection": self.collection})
            assert deleted.is_success == (id in self.texts)
            self.texts.pop(id, None)
            self.owners.pop(id, None)
        self.check("nobody", {})

    def check(self, actor, offered):
        """Nothing has changed but the actor's own documents, and those only to what it offered. Returns the lost."""
        catalog = self.targets[0].writer.catalog
        now = {id: found.text for id, found in catalog.get("default", self.collection, FILES + ROWS).items()}
        for id in now.keys() | self.texts.keys():
            if now.get(id) != self.texts.get(id):
                assert self.owners.setdefault(id, actor) == actor, f"{actor} changed {id}"
                assert now.get(id) == offered.get(id)
        gone = self.texts.keys() - now.keys()
        self.texts, self.owners = now, {id: self.owners[id] for id in now}
        return gone


@pytest.mark.parametrize("seed", range(2))
def test_no_document_changes_except_through_its_own_source_or_by_its_id(server, llama, tmp_path, seed):
    with closing(Catalog(server.store)) as catalog, closing(Client(str(server.base_url))) as client:
        local = LocalTarget(catalog, ModelSettings(llama), Scope(), str(seed))
        world = World(seed, tmp_path, server, [local, RemoteTarget(client, str(seed), "")])
        steps = [world.sync, world.upload, world.write_by_id, world.delete_by_id]
        for step in world.random.choices(steps, [10, 6, 1, 3], k=100):
            step()
    assert len(+world.seen) == 5, world.seen
