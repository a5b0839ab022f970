"""Kills a process that writes, replaces, deletes and evicts, and checks the store after each kill.

python -m tests.storage.crashes 200

Half of the kills fall on a seeded line of the storage package, and half on a seeded time, which reaches into SQLite.
"""

import json
import os
import random
import signal
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import closing
from pathlib import Path

import torch

import storage
from service.ingestion.stores import take_up
from storage.catalog import upkeep
from storage.catalog.catalog import Catalog
from storage.kv.segment_store import SegmentStore
from tests.support.synthetic import FILE_BYTES, is_right, key_of, on_disk, put, read, texts

CAP = 14 * FILE_BYTES
LONGEST_RUN_LINES = 2500


def work_until_killed(folder, chance, pipe):
    catalog, lines = Catalog(folder), chance.randrange(1, LONGEST_RUN_LINES)
    store = SegmentStore(catalog.disk, 0)

    def say(*words):
        os.write(pipe, json.dumps(words).encode() + b"\n")

    def die(frame):
        stack = {entry.name for entry in traceback.extract_stack(frame)}
        say("killed", "evict" if "_make_room" in stack else None)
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
    while True:
        name = str(chance.randrange(8))
        text = None if chance.random() < 0.35 else " ".join(f"w{chance.randrange(40)}" for _ in range(3))
        say("begun", name, text)
        if text:
            put(catalog, store, name, text)
        else:
            catalog.delete("t", "c", name)
        say("acknowledged", name, text)


def check(folder, known, unsure):
    """Returns the texts, which are the acknowledged ones but for the change that was under way."""
    with closing(Catalog(folder)) as catalog:
        take_up(catalog, "bfloat16", CAP)
        found, store, files = texts(catalog), SegmentStore(catalog.disk, 0), on_disk(folder)
        assert found in [{name: text for name, text in one.items() if text} for one in (known, known | unsure)]
        assert all(is_right(read(store, key), key) for key in files)
        assert sum(files.values()) == upkeep.stats(catalog, None)["kv_bytes"] <= CAP
        assert not list(upkeep.verify(catalog, None, iter))
        assert not list(folder.glob("incoming/*"))
        for text in found.values():
            assert all(catalog.is_claimed(key_of(word)) for word in text.split())
        upkeep.collect_garbage(catalog)
        assert on_disk(folder).keys() == files.keys() & {
            key_of(word) for text in found.values() for word in text.split()
        }
    return found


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
        unsure, kind = {}, "between"
        with open(source) as said:
            for event, *details in map(json.loads, said):
                if event == "begun":
                    unsure = dict([details])
                    kind = "delete" if details[1] is None else "replace" if known.get(details[0]) else "write"
                elif event == "acknowledged":
                    known, unsure, kind = known | unsure, {}, "between"
                else:
                    kind = details[0] or kind
        assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
        known = check(folder, known, unsure)
        during[kind] += 1
    return during


if __name__ == "__main__":
    torch.set_num_threads(1)  # a forked child has no thread pool
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(crash(Path(scratch), int(sys.argv[1]))))
