"""Brings a prompt's saved prefix into the prefix cache, where the planner then finds it like any other."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from blender.engine.request import Request
from blender.engine.runtime import Runtime
from blender.kvcache.block_table import BlockTable
from blender.kvcache.prefix_cache import Provenance
from blender.kvcache.prefix_files import Parts, PrefixFile, SavedPrefix, blank_parts, copy_in
from blender.prompt import Prompt
from blender.settings import BlendSettings
from blender.specs import BLOCK_TOKENS, blocks_for
from blender.work import Work
from storage.errors import DamagedSegmentError
from storage.kv.prefix_file import read_into

_READERS = 4
_FILES_AHEAD = 8
_BRIEF_SECONDS = 0.25  # so short a read is not weighed against a prediction


def restore(runtime: Runtime, request: Request, index: int) -> Work[None]:
    """For the request's prompt of that index. It may raise PoolFullError, before any work is done."""
    prompt = request.prompts[index]
    prefixes = runtime.prefixes
    reach, _ = runtime.planner.caches.reach(prompt, request.blend)
    known = prefixes.match(prompt.scope, prompt.tokens[:reach], None)
    files = [file for file in _usable(runtime, request.saved[index], reach) if file.end > known.tokens]
    if not files or known.tokens == reach:
        return
    if not _is_quicker(runtime, prompt, request.blend, files):
        return
    with prefixes.share(known) as cache:
        cache.reserve(files[0].start, files[-1].end)
        cache.states.want([files[-1].end])
        end = yield from _read(runtime, cache, files)
        if end < files[-1].end:
            cache.states.release()
        if end > known.tokens and request.keep:
            prefixes.keep(prompt.scope, prompt.tokens[:end], cache, Provenance(), None)


def _usable(runtime: Runtime, saved: SavedPrefix, reach: int) -> list[PrefixFile]:
    """The files of the longest start that a prefill can go on from, and that the prefix cache can hold."""
    config = runtime.pool.config
    room = (runtime.prefixes.most_blocks - config.state_blocks) // len(config.groups)
    if not config.state_blocks:
        files = [*saved.blocks, *saved.endings[-1:]]
        return [file for file in files if file.start < reach and blocks_for(file.end) <= room]
    states = [file for file in saved.endings if file.end <= reach and blocks_for(file.end) <= room]
    if not states:
        return []
    return [*saved.blocks[: states[-1].start // BLOCK_TOKENS], states[-1]]


def _is_quicker(runtime: Runtime, prompt: Prompt, settings: BlendSettings, files: Sequence[PrefixFile]) -> bool:
    """Whether reading the files is quicker than the blend or the prefill that their tokens would get otherwise."""
    config = runtime.pool.config
    rates = runtime.planner.rates
    end = files[-1].end
    reading = (len(files) * len(config.groups) + config.state_blocks) * config.kv_bytes / rates.disk_bytes_per_second
    if reading < _BRIEF_SECONDS:
        return True
    plan = runtime.planner.plan(prompt, settings)
    ahead_of_segments = min(end, plan.rest.prefix) - plan.known.tokens
    rows = max(ahead_of_segments, plan.rows - (len(prompt.tokens) - end))
    blend_reading = sum(
        runtime.segment_keys.shape(len(hit.span.segment)).file_bytes / rates.disk_bytes_per_second
        for hit in plan.hits
        if hit.source == "disk" and hit.span.positions.stop <= end
    )
    return reading < blend_reading + rates.compute_seconds(max(rows, 0), end / 2)


def _read(runtime: Runtime, cache: BlockTable, files: Sequence[PrefixFile]) -> Work[int]:
    """Reads the files into the cache. Returns where the KV ends, which is early if a file is damaged or has gone."""
    threads = ThreadPoolExecutor(_READERS, "kvblend-restore")
    try:
        reads = deque(threads.submit(_read_file, runtime, file) for file in files[:_FILES_AHEAD])
        for following, file in enumerate(files, _FILES_AHEAD):
            read = reads.popleft()
            while not read.done():
                yield read
            try:
                parts = read.result()
            except DamagedSegmentError as error:
                runtime.store.discard(error)
                return file.start
            if following < len(files):
                reads.append(threads.submit(_read_file, runtime, files[following]))
            copy_in(cache, file, parts)
            if following % _FILES_AHEAD == 0:
                yield None
        return files[-1].end
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _read_file(runtime: Runtime, file: PrefixFile) -> Parts:
    parts = blank_parts(runtime.pool, file)
    read_into(runtime.store.disk, file.key, parts)
    return parts
