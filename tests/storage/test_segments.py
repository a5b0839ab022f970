import errno
import os
import threading

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from storage.errors import DamagedSegmentError, StoreFullError
from storage.loading import Loading
from storage.segment import Scope, SegmentKV, SegmentShape, segment_key
from storage.segment_file import SegmentReader
from storage.segment_store import SegmentStore

SHAPE = SegmentShape(layers=3, kv_heads=2, tokens=11, digest_tokens=2, head_dim=16, dtype=torch.bfloat16)
SEGMENT = SegmentKV(
    torch.randn(SHAPE.kv).bfloat16(),
    torch.arange(6, dtype=torch.int32).view(3, 2),
    torch.ones(3, 2, 2, 2, 16).bfloat16(),
)
PARTS = list(SEGMENT.parts())


def read(store, key="aa"):
    with Loading(store, {key: SHAPE}, PARTS) as loading:
        loading.wait(*PARTS)
    return loading.segments[key]


def same(parts):
    return parts.keys() == set(PARTS) and all(torch.equal(parts[name], SEGMENT.parts()[name]) for name in PARTS)


def test_a_segment_comes_back_through_our_reader_and_through_safetensors(tmp_path):
    store = SegmentStore(tmp_path, 0)
    store.write("aa", SEGMENT)
    assert same(read(store).parts())
    assert same(safetensors.torch.load_file(store.path("aa")))


@given(where=st.floats(0, 1, exclude_max=True), flip=st.integers(0, 255))
def test_a_cut_or_changed_file_never_gives_wrong_kv(tmp_path_factory, where, flip):
    store = SegmentStore(tmp_path_factory.mktemp("store"), 1 << 20)
    store.write("aa", SEGMENT)
    content = bytearray(store.path("aa").read_bytes())
    at = int(where**2 * len(content))
    content[at] ^= flip
    store.path("aa").write_bytes(content if flip else content[:at])
    try:
        assert same(read(store).parts())
    except DamagedSegmentError:
        assert store.locate("aa") == "disk"
        assert not store.is_sound("aa", SHAPE)


def test_a_file_under_another_key_is_refused(tmp_path):
    store = SegmentStore(tmp_path, 0)
    store.write("aab", SEGMENT)
    store.path("aab").rename(store.path("aac"))
    with pytest.raises(DamagedSegmentError, match="another format or key"):
        read(store, "aac")


def test_the_memory_tier_keeps_the_latest_reads_within_its_size(tmp_path):
    store = SegmentStore(tmp_path, 2 * SEGMENT.nbytes)
    for key in ("aa", "bb", "cc"):
        store.write(key, SEGMENT)
    for key in ("aa", "bb", "aa", "cc"):
        read(store, key)
    assert [store.locate(key) for key in ("aa", "bb", "cc", "dd")] == ["memory", "disk", "memory", "miss"]


def test_later_parts_load_before_anyone_waits_for_them(tmp_path, monkeypatch):
    store, last_read, original = SegmentStore(tmp_path, 0), threading.Event(), SegmentReader.read
    store.write("aa", SEGMENT)
    monkeypatch.setattr(SegmentReader, "read", lambda r, name: [original(r, name), r.complete and last_read.set()][0])
    with Loading(store, {"aa": SHAPE}, PARTS):
        assert last_read.wait(60)


def test_a_full_disk_leaves_the_old_file_and_no_litter(tmp_path, monkeypatch):
    def no_room(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store = SegmentStore(tmp_path, 0)
    store.write("aa", SEGMENT)
    monkeypatch.setattr(os, "fsync", no_room)
    with pytest.raises(StoreFullError):
        store.write("aa", SegmentKV.blank(SHAPE))
    assert list(store.path("aa").parent.iterdir()) == [store.path("aa")]
    assert same(read(store).parts())


def test_every_field_changes_the_key_and_fields_do_not_run_together():
    base = {"model": "m", "recipe": "r", "dtype": torch.float16, "scope": Scope("ab", "c"), "tokens": [1, 2]}
    changes = [{}, {"model": "n"}, {"recipe": "s"}, {"dtype": torch.bfloat16}, {"tokens": [2, 1]}]
    changes += [{"scope": scope} for scope in (Scope("a", "bc"), Scope("ab", ""), Scope("x", "c"))]
    assert len({segment_key(**base | change) for change in changes}) == len(changes)


def test_damage_in_a_part_that_nobody_needed_is_removed_and_spares_the_other_segments(tmp_path):
    store = SegmentStore(tmp_path, 1 << 20)
    for key in ("aa", "bb"):
        store.write(key, SEGMENT)
    store.path("aa").write_bytes(store.path("aa").read_bytes()[:-4] + b"oops")
    with Loading(store, {"aa": SHAPE, "bb": SHAPE}, PARTS) as loading:
        loading.wait(PARTS[0])
        loading.finish()
    assert [store.locate(key) for key in ("aa", "bb")] == ["miss", "memory"]


@pytest.mark.parametrize("failing", ["os.preadv", "pathlib.Path.open"])
def test_a_file_that_cannot_be_read_for_now_is_kept(tmp_path, monkeypatch, failing):
    def fail(*_, **__):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    store = SegmentStore(tmp_path, 0)
    store.write("aa", SEGMENT)
    with monkeypatch.context() as patch:
        patch.setattr(failing, fail)
        with pytest.raises(DamagedSegmentError) as raised:
            read(store)
    store.discard(raised.value)
    assert same(read(store).parts())
