"""The stored KV that trials blend."""

from collections.abc import Iterable, Sequence, Set
from functools import partial

from blender.engine.runtime import Runtime
from blender.method.precompute import in_passes
from blender.prompt import Prompt
from blender.work import Work, aside
from storage.keys import Scope
from storage.kv.segment_store import SegmentStore, Source
from storage.kv.segment_writer import SegmentWriter


class PartialStore(SegmentStore):
    withheld: Set[str] = frozenset()
    """The keys that are misses, even if their files are there."""

    def locate(self, key: str) -> Source:
        return "miss" if key in self.withheld else super().locate(key)


def precompute(runtime: Runtime, scope: Scope, segments: Iterable[Sequence[int]]) -> Work[None]:
    """Stores those whose files are not there."""
    writer = SegmentWriter(runtime.store.disk)
    by_key = {runtime.segment_keys.key(scope, segment): segment for segment in segments}
    missing = [key for key in by_key if not writer.holds(key)]
    for keys in in_passes(missing, lambda key: len(by_key[key])):
        computed = yield from runtime.precomputer.compute(*(by_key[key] for key in keys))
        for key, segment in zip(keys, computed, strict=True):
            yield from aside(partial(writer.write, key, segment))


def precompute_all(runtime: Runtime, prompt: Prompt) -> Work[None]:
    return precompute(runtime, prompt.scope, (span.segment for span in prompt.spans))
