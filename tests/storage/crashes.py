"""Kills a process that changes a store in every way that there is, and checks the store after each kill.

python -m tests.storage.crashes 2000

Half of the kills fall on a seeded line of the storage package, and half on a seeded time, which reaches into SQLite.
"""

import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
import sqlalchemy as sa
import torch

import storage
from service.ingestion.stores import apply_settings
from storage.catalog import upkeep
from storage.catalog.backup import back_up, restore
from storage.catalog.catalog import Catalog
from storage.catalog.prefixes import PrefixPart, keys_of_prefixes
from storage.db.schema import learned, passages, postings, vectors
from storage.document import Document, Passage
from storage.errors import StoreFullError
from storage.keys import Scope, place_of
from storage.kv.ledger import Owner
from storage.kv.segment_file import serialize
from storage.kv.segment_store import SegmentStore
from storage.kv.segment_writer import SegmentWriter
from storage.search.vectors import Vectors
from tests.support.synthetic import (
    FILE_BYTES,
    is_right,
    key_of,
    kv_of,
    on_disk,
    put,
    put_job,
    read,
    rows_of,
    search,
    texts,
)

CAP = 14 * FILE_BYTES
LONGEST_RUN_LINES = 2500
EVER_SAVED = set()
KINDS = {
    "write": 8,
    "job": 3,
    "text": 3,
    "demand": 4,
    "delete": 4,
    "delete collection": 1,
    "embed": 2,
    "learn": 3,
    "save prefix": 4,
    "drop prefix": 1,
    "backup": 2,
}


def work_until_killed(folder, chance, pipe):
    catalog, lines = Catalog(folder), chance.randrange(1, LONGEST_RUN_LINES)
    store, catalog.cleared_at_once = SegmentStore(catalog.disk, 0), chance.choice([None, 1])

    def say(*words):
        os.write(pipe, json.dumps(words).encode() + b"\n")

    def die(frame):
        stack = {entry.name for entry in traceback.extract_stack(frame)}
        say("killed", "evict" if "_evict" in stack and "remove" in stack else None)
        os.kill(os.getpid(), signal.SIGKILL)

    def trace(frame, event, _):
        nonlocal lines
        if not frame.f_code.co_filename.startswith(storage.__path__[0]):
            return None
        if (lines := lines - 1) == 0:
            die(frame)
        return trace

    if chance.random() < 0.5:
        sys.settrace(trace)
    else:
        signal.setitimer(
            signal.ITIMER_REAL, chance.uniform(0.01, 0.25)
        )  # unhandled, it ends the process as SIGKILL does
    index = Vectors(catalog.database, 1, 8)
    while True:
        (kind,), name = chance.choices(list(KINDS), list(KINDS.values())), str(chance.randrange(8))
        text = " ".join(f"w{chance.randrange(40)}" for _ in range(3))
        changes = {"write": {name: text}, "job": {name: text}, "text": {name: text}, "delete": {name: None}}.get(
            kind, {}
        )
        say("begun", kind, dict.fromkeys(map(str, range(8))) if kind == "delete collection" else changes)
        match kind:
            case "write":
                put(catalog, store, name, text)
            case "job":
                put_job(catalog, Scope("t"), "c", [Document(text, name)])
                finish_jobs(catalog)
            case "text":
                catalog.put("t", "c", [(Document(text, name), rows_of(text))])
            case "demand":
                for row in rows_of(text):
                    catalog.disk.note_use(row.key)
                    fill(catalog, row.key)
            case "delete":
                catalog.delete("t", "c", name)
                catalog.clear_more()
            case "delete collection":
                catalog.delete_collection("t", "c")
            case "embed":
                index.add({number: np.ones((2, 8)) for number in index.backlog(16)})
            case "learn":
                with catalog.disk.filling(), suppress(StoreFullError):
                    SegmentWriter(catalog.disk, owner=Owner(place_of("t"), True)).write(
                        key_of(text), kv_of(key_of(text))
                    )
                    catalog.learned.add(
                        "t", 1, Passage(text), 1, key_of(text), FILE_BYTES, catalog.deletions.known("t")
                    )
                catalog.deletions.news()
                catalog.learned.trim(3 * FILE_BYTES)
            case "save prefix":
                for document in catalog.get("t", "c", [name]).values():
                    save_prefix(catalog, document)
                catalog.learned.trim(5 * FILE_BYTES)
            case "drop prefix":
                catalog.prefixes.forget(prefix_keys(Document(text, name))[0])
            case "backup":
                back_up(folder, folder.with_name("backup"))
                if not folder.with_name("restored").exists():
                    restore(folder.with_name("backup"), folder.with_name("restored"))
        say("acknowledged")


def prefix_keys(document):
    """A system prompt's file, and two that hold the document."""
    return [key_of("system"), *(key_of(f"{document.id} {document.text} {part}") for part in range(2))]


def save_prefix(catalog, document):
    keys, now, deletions = prefix_keys(document), time.time(), catalog.deletions.number("t")
    catalog.prefixes.touch({key: now - number for number, key in enumerate(keys)})
    for number, (parent, key) in enumerate(pairwise([None, *keys])):
        part = PrefixPart(
            key, parent, "Unlike any document.", [("c", document.id)] if number == 1 else [], now - number
        )
        with suppress(StoreFullError):
            catalog.prefixes.add("t", part, serialize(key, kv_of(key)), deletions)


def fill(catalog, key):
    """As a server does for a job, and for a passage that has been asked for."""
    for heat in catalog.heats([key]).values():
        with suppress(StoreFullError):
            SegmentWriter(catalog.disk, owner=Owner(place_of("t"), heat=heat)).write(key, kv_of(key))
            catalog.disk.abandon([key])
            catalog.note_computed([key])


def finish_jobs(catalog):
    while step := catalog.jobs.start_step():
        catalog.jobs.set_attempts(step, step.attempts + 1)
        for document in catalog.get("t", "c", [step.document]).values():
            catalog.complete("t", "c", document, rows := rows_of(document.text))
            for row in rows:
                fill(catalog, row.key)
        catalog.jobs.finish_step(step, None)


def check_copies(folder, states):
    """A backup, and a store that was restored from it, are whole if they are there at all."""
    backup, restored = folder.with_name("backup"), folder.with_name("restored")
    if backup.exists():
        if not (restored / "catalog.sqlite").exists():
            restore(backup, restored)
        with closing(Catalog(restored)) as catalog:
            assert texts(catalog) in states
        backup.unlink()
        shutil.rmtree(restored)


def check(folder, known, unsure):
    """Returns the texts, which are the acknowledged ones but for the change that was under way."""
    with closing(Catalog(folder)) as catalog:
        apply_settings(catalog, "bfloat16", CAP)
        found, store, files = texts(catalog), SegmentStore(catalog.disk, 0), on_disk(folder)
        assert found in [present(known), present(known | unsure)]
        assert all(is_right(read(store, key), key) for key in files)
        assert sum(files.values()) == catalog.disk.used_bytes() <= CAP
        assert not list(upkeep.verify(catalog, None, iter))
        assert not list(folder.glob("incoming/*"))
        for name, text in found.items():
            assert all(catalog.is_claimed(key_of(word)) for word in text.split())
            assert name in {hit.document_id for hit in search(catalog, text, 50)}
        finish_jobs(catalog)
        with catalog.database.transaction() as connection:
            for table in (postings, vectors):
                assert not connection.scalar(
                    sa.select(sa.exists().where(table.c.passage.not_in(sa.select(passages.c.number))))
                )
            wanted = {key_of(word) for text in found.values() for word in text.split()}
            wanted |= set(connection.scalars(sa.select(learned.c.key)))
            saved = keys_of_prefixes(connection)
        assert saved <= {key for name, text in found.items() for key in prefix_keys(Document(text, name))} | {
            key_of("system")
        }
        files = on_disk(folder)
        EVER_SAVED.update(
            key for name, text in (found | present(known)).items() for key in prefix_keys(Document(text, name))
        )
        assert files.keys() & EVER_SAVED <= saved  # a delete would miss any other
        upkeep.collect_garbage(catalog)
        assert on_disk(folder).keys() == files.keys() & wanted
    return found


def present(texts):
    return {name: text for name, text in texts.items() if text}


def crash(folder, kills):
    """Returns how many kills fell in each kind of work."""
    known, during = check(folder, {}, {}), Counter()
    for seed in range(kills):
        source, pipe = os.pipe()
        if not (child := os.fork()):
            try:
                work_until_killed(folder, random.Random(seed), pipe)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        os.close(pipe)
        unsure, kind, states = {}, "between", [known]
        with open(source) as said:
            for event, *details in map(json.loads, said):
                if event == "begun":
                    kind, unsure = details
                elif event == "acknowledged":
                    known, unsure, kind = known | unsure, {}, "between"
                    states.append(present(known))
                else:
                    kind = details[0] or kind
        assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
        known = check(folder, known, unsure)
        check_copies(folder, states)
        during[kind] += 1
    return during


if __name__ == "__main__":
    torch.set_num_threads(1)  # a forked child has no thread pool
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(crash(Path(scratch, "store"), int(sys.argv[1]))))
