import errno
import os
import threading
from contextlib import closing

import pytest
import safetensors.torch
import torch

from storage.catalog.catalog import Catalog
from storage.errors import DamagedSegmentError, StoreFullError
from storage.keys import Scope, segment_key
from storage.kv.loading import Loading
from storage.kv.quantization import decode, encode
from storage.kv.segment_file import SegmentReader
from storage.kv.segment_store import SegmentStore
from storage.kv.segment_writer import SegmentWriter
from tests.support.servers import until
from tests.support.synthetic import PARTS, SHAPE, is_right, key_of, kv_of, on_disk, read

A, B, C, D = map(key_of, "abcd")


@pytest.fixture
def store(tmp_path):
    with closing(Catalog(tmp_path)) as catalog:
        filled = SegmentStore(catalog.disk, 2 * kv_of(A).nbytes)
        for key in (A, B, C):
            SegmentWriter(filled.disk).write(key, kv_of(key))
        yield filled


def test_a_segment_comes_back_through_our_reader_and_through_safetensors(store):
    assert is_right(read(store, A), A)
    assert is_right(safetensors.torch.load_file(store.disk.path(A)), A)


def test_a_file_under_another_key_is_refused(store):
    store.disk.path(A).replace(store.disk.path(B))
    with pytest.raises(DamagedSegmentError, match="another format or key"):
        read(store, B)


def test_the_memory_tier_keeps_the_latest_reads_within_its_size_and_follows_the_disk(store):
    for key in (A, B, A, C):
        read(store, key)
    assert [store.locate(key) for key in (A, B, C, D)] == ["memory", "disk", "memory", "miss"]
    store.disk.remove([A])
    assert store.locate(A) == "miss"


def test_later_parts_load_before_anyone_waits_for_them(store, monkeypatch):
    last_read, original = threading.Event(), SegmentReader.read
    monkeypatch.setattr(SegmentReader, "read", lambda r, name: [original(r, name), r.complete and last_read.set()][0])
    with Loading(store, {A: SHAPE}, [PARTS]):
        assert last_read.wait(60)


def test_a_full_disk_leaves_the_old_file_and_no_litter(store, monkeypatch, tmp_path):
    def no_room(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", no_room)
    with pytest.raises(StoreFullError):
        SegmentWriter(store.disk).write(A, kv_of(B))
    assert not list(tmp_path.glob("incoming/*"))
    assert is_right(read(store, A), A)


def test_every_field_changes_the_key_and_fields_do_not_run_together():
    base = {"model": "m", "recipe": "r", "dtype": "float16", "scope": Scope("ab", "c"), "tokens": [1, 2]}
    changes = [{}, {"model": "n"}, {"recipe": "s"}, {"dtype": "int8"}, {"tokens": [2, 1]}]
    changes += [{"scope": scope} for scope in (Scope("a", "bc"), Scope("ab", ""), Scope("x", "c"))]
    assert len({segment_key(**base | change) for change in changes}) == len(changes)


def test_damage_in_a_part_that_nobody_needed_is_set_aside_and_spares_the_other_segments(store, tmp_path):
    store.disk.path(A).write_bytes(store.disk.path(A).read_bytes()[:-4] + b"oops")
    with Loading(store, {A: SHAPE, B: SHAPE}, [[part] for part in PARTS]) as loading:
        loading.wait(PARTS[0])
        if rest := loading.finish():
            rest.result()
    assert [store.locate(key) for key in (A, B)] == ["miss", "memory"]
    until(lambda: on_disk(tmp_path).keys() == {f"{A}.damaged", B, C})


@pytest.mark.parametrize("failing", ["os.preadv", "pathlib.Path.open"])
def test_a_file_that_cannot_be_read_for_now_is_kept(store, monkeypatch, failing):
    def fail(*_, **__):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with monkeypatch.context() as patch:
        patch.setattr(failing, fail)
        with pytest.raises(DamagedSegmentError) as raised:
            read(store, A)
    store.discard(raised.value)
    assert is_right(read(store, A), A)


def test_int8_is_within_half_a_step_of_each_rows_own_scale():
    rows = torch.randn(2, 3, 5, 64, generator=torch.Generator().manual_seed(0)) * torch.logspace(-6, 6, 5)[:, None]
    rows[0, 0] = 0
    encoded = encode(rows, torch.int8)
    assert encoded.nbytes <= 0.55 * rows.half().nbytes
    assert ((decode(encoded) - rows).abs() <= rows.abs().amax(-1, keepdim=True) / 253).all()
