"""How segments reach the memory tier without holding up a first token."""

import threading

import pytest

from blender.method.costs import Rates
from blender.settings import BlendSettings
from storage.kv.segment_file import SegmentReader
from tests.support.engines import Loop, ask
from tests.support.rig import Rig
from tests.support.servers import until

AUTO = BlendSettings("auto", 0.1)


def on_a_slow_disk(llama, folder, memory):
    rig = Rig(llama, folder, memory=memory)
    rig.store()
    rig.runtime.planner.rates = Rates(0.001, 0.001, 0.0002, disk_bytes_per_second=1e3)
    return rig


def sources(rig):
    return {lookup.source for lookup in rig.runtime.planner.look_up(rig.prompt())}


@pytest.fixture
def held_reads(monkeypatch):
    """Reads stand still until `go` is set. `asked` is set by the first."""
    go, read = threading.Event(), SegmentReader.read
    go.asked = threading.Event()

    def slow_read(reader, names):
        go.asked.set()
        assert go.wait(60)
        return read(reader, names)

    monkeypatch.setattr(SegmentReader, "read", slow_read)
    yield go
    go.set()


def test_auto_blends_from_memory_what_the_disk_was_too_slow_for(llama, tmp_path, held_reads):
    rig = on_a_slow_disk(llama, tmp_path, 1 << 24)
    modes = [rig.prefill(rig.prompt(), AUTO).report.mode for _ in range(2)]
    assert (modes, sources(rig)) == (["full", "full"], {"disk"})  # neither waited for the reading
    held_reads.set()
    until(lambda: sources(rig) == {"memory"})
    assert rig.prefill(rig.prompt(), AUTO).report.mode == "blend"


@pytest.mark.parametrize(("memory", "settings"), [(1 << 16, AUTO), (1 << 24, BlendSettings("full"))])
def test_nothing_is_read_that_memory_cannot_hold_or_the_mode_does_not_use(llama, tmp_path, memory, settings):
    rig = on_a_slow_disk(llama, tmp_path, memory)
    taken = []
    rig.runtime.store.take = lambda key, shape: taken.append(key)
    assert rig.prefill(rig.prompt(), settings).report.mode == "full"
    assert not taken


@pytest.mark.parametrize("damage", [lambda content: content[:-1] + bytes([content[-1] ^ 1]), lambda _: b"junk"])
def test_warming_sets_a_damaged_segment_aside(llama, tmp_path, damage):
    rig = on_a_slow_disk(llama, tmp_path, 1 << 24)
    path = rig.runtime.store.disk.path(rig.runtime.planner.look_up(rig.prompt())[0].key)
    path.write_bytes(damage(path.read_bytes()))
    until(lambda: rig.prefill(rig.prompt(), AUTO).cache.release() or sources(rig) == {"miss", "memory"})
    until(lambda: not path.exists())


def test_decoding_goes_on_while_a_prefill_waits_for_the_disk(llama, tmp_path, held_reads):
    rig = on_a_slow_disk(llama, tmp_path, 0)
    running, waiting = ask(rig.prompt([]), tokens=60), ask(rig.prompt(), BlendSettings("blend", 0.1, "digest"))
    loop = Loop(rig, running, waiting, runs_during_reads=True)
    loop.until(lambda: running.listener.ended)
    assert held_reads.asked.wait(60)
    assert not waiting.listener.tokens
    held_reads.set()
    loop.drain()
    assert waiting.listener.report.reused_tokens
