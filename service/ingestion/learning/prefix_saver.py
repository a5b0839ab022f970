"""Writes the exact KV of a prefix to the store, once it has opened two prompts."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from blender.engine.runtime import Runtime
from blender.engine.thread import Engine
from blender.kvcache.prefix_files import Parts, PrefixFile, copy_out
from blender.specs import BLOCK_TOKENS, SHORTEST_SAVED_PREFIX
from service.ingestion.learning.openings import Opening, Openings, opening_of
from service.prompts.builder import TokenizedPrompt
from storage.catalog.catalog import Catalog
from storage.catalog.prefixes import PrefixPart
from storage.errors import StoreFullError
from storage.keys import Scope
from storage.kv.prefix_file import serialize
from storage.kv.references import in_parts

_WAITING_PROMPTS = 128
_AWAITING_EXACT_KV = 16
_POLL_SECONDS = 0.25
_STOP_SECONDS = 30
_COPIED_AT_ONCE = 8  # files, between two of the engine's steps
_MOST_STATES = 3
_HEADER_BYTES_A_LAYER = 256  # at most
_SECONDS_A_TOKEN = 1e-5  # by which a file counts as used earlier than the prefix's start

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Visit:
    """A prompt that waits for its start to be saved."""

    opening: Opening
    recurring: int | None = None
    """How many of its tokens have opened another prompt, once that is known."""
    refined: int = 0
    """How many prefixes the engine had made exact when it was last tried."""
    is_dropped: bool = False


class PrefixSaver:
    """Any thread may use it. It has a thread of its own, which outlasts the event loop so that a stop loses nothing."""

    def __init__(self, engine: Engine, catalog: Catalog, size: int) -> None:
        """`size` is the cap on all learned KV. With 0 it does nothing."""
        self._engine = engine
        self._catalog = catalog
        self._size = size
        self._openings = Openings()
        self._visits: deque[_Visit] = deque(maxlen=_WAITING_PROMPTS)
        self._inexact: deque[_Visit] = deque(maxlen=_AWAITING_EXACT_KV)
        """Those whose KV was not all exact. They are tried again when the engine has refined more."""
        self._current: _Visit | None = None
        self._changed = threading.Condition()
        self._writing = threading.Lock()
        self._deadline: float | None = None
        self._thread = threading.Thread(target=self._run, name="kvblend-prefixes", daemon=True)
        self._thread.start()

    @property
    def backlog(self) -> int:
        with self._changed:
            return len(self._visits) + (1 if self._current else 0)

    def notice(self, prompts: Sequence[TokenizedPrompt], deletions: int) -> None:
        """`deletions` is how many their tenant had had before they were built."""
        if not self._size:
            return
        for tokenized in prompts:
            key = self._engine.startup.result().prefix_keys.first(tokenized.prompt.scope, tokenized.prompt.tokens)
            if key:
                with self._changed:
                    self._visits.append(_Visit(opening_of(tokenized, key, deletions)))
                    self._changed.notify()

    def forget(self, tenant: str) -> None:
        """Drops from memory the prompts that came before the tenant's last delete."""
        deletions = self._catalog.deletions.known(tenant)
        self._drop_prompts(lambda opening: opening.scope.tenant == tenant and opening.deletions < deletions)

    def drop(self, key: str) -> None:
        """All that begins with this file leaves the memory and the store. It waits for the store's lock."""
        self._drop_prompts(lambda opening: opening.key == key)
        with self._writing:
            self._catalog.prefixes.forget(key)

    def _drop_prompts(self, condition: Callable[[Opening], bool]) -> None:
        with self._changed:
            self._openings.forget(condition)
            if self._current and condition(self._current.opening):
                self._current.is_dropped = True
            for queue in (self._visits, self._inexact):
                for visit in [one for one in queue if condition(one.opening)]:
                    queue.remove(visit)

    def finish(self) -> None:
        """Saves what is waiting, as far as it can in half a minute. Call it before the engine stops."""
        with self._changed:
            self._deadline = time.monotonic() + _STOP_SECONDS
            self._changed.notify()
        self._thread.join(_STOP_SECONDS + 1)

    @property
    def _is_out_of_time(self) -> bool:
        return self._deadline is not None and time.monotonic() > self._deadline

    def _run(self) -> None:
        """Nobody waits for this work, so a failure is logged and passed over."""
        for visit in iter(self._next, None):
            try:
                self._study(visit)
            except Exception as error:
                log.warning("A prefix could not be saved", exc_info=error)

    def _next(self) -> _Visit | None:
        """Waits for one. None once the saver is to finish and has no more, or no more time."""
        with self._changed:
            self._current = None
            while not self._is_out_of_time:
                for visit in [one for one in self._inexact if one.refined != self._engine.refined]:
                    self._inexact.remove(visit)
                    self._visits.append(visit)
                if self._visits:
                    visit = self._visits.popleft()
                    self._current = visit
                    if visit.recurring is None:
                        visit.recurring = self._openings.see(visit.opening)
                    return visit
                if self._deadline is not None:
                    break
                self._changed.wait(_POLL_SECONDS if self._inexact else None)
        return None

    def _study(self, visit: _Visit) -> None:
        """Writes the files that the prompt's recurring start lacks."""
        opening = visit.opening
        disk = self._catalog.disk
        now = time.time()
        scope, tokens = opening.scope, tuple(opening.tokens.tolist())
        visit.refined = self._engine.refined
        saved = self._engine.saved_prefix(scope, tokens)
        if saved.blocks:
            self._catalog.prefixes.touch({file.key: _used(file, now) for file in [*saved.blocks, *saved.endings]})
        # A file shows that all ahead of it has recurred, so a gap is filled at the next use.
        blocks = self._engine.startup.result().prefix_keys.blocks(scope, tokens[: opening.learnable])
        recurring = max([visit.recurring or 0, *(file.end for file in blocks if disk.has(file.key))])
        if recurring < SHORTEST_SAVED_PREFIX:
            return
        files = self._exact_files(opening, tokens[:recurring], blocks)
        lacking = [file for file in files if not disk.has(file.key)]
        if lacking:
            with suppress(StoreFullError):
                self._write(visit, tokens, lacking, now)
            self._catalog.learned.trim(self._size)
        if recurring - max((file.end for file in files), default=0) >= BLOCK_TOKENS:
            with self._changed:
                if not visit.is_dropped:
                    self._inexact.append(visit)

    def _exact_files(self, opening: Opening, tokens: tuple[int, ...], blocks: Sequence[PrefixFile]) -> list[PrefixFile]:
        """Those that the prefix cache has the KV for, as far as they fit under the cap."""
        ends = self._engine.between_steps(partial(_exact_ends, opening.scope, tokens, self._size)).result()
        if not ends:
            return []
        keys = self._engine.startup.result().prefix_keys
        whole = blocks[: max(ends) // BLOCK_TOKENS]
        if not keys.has_states:
            ends = [end for end in set(opening.boundaries) if whole[-1].end < end <= ends[0]]
        endings = [keys.ending(opening.scope, tokens, blocks, end) for end in ends]
        return sorted([*whole, *endings], key=lambda file: (file.end, file.has_state))

    def _write(self, visit: _Visit, tokens: tuple[int, ...], files: Sequence[PrefixFile], now: float) -> None:
        opening, tokenizer = visit.opening, self._engine.startup.result().tokenizer
        for file, parts in self._catalog.database.in_turns(self._copies(opening.scope, tokens, files)):
            text = tokenizer.decode(tokens[max(0, file.start - BLOCK_TOKENS) : file.end])
            documents = [name for name, start in opening.documents.items() if file.start <= start < file.end]
            part = PrefixPart(key=file.key, parent=file.parent, text=text, documents=documents, used=_used(file, now))
            content = serialize(file.key, parts)
            with self._writing:
                if visit.is_dropped or self._is_out_of_time:
                    return
                if not self._catalog.prefixes.add(opening.scope.tenant, part, content, opening.deletions):
                    return

    def _copies(
        self, scope: Scope, tokens: tuple[int, ...], files: Sequence[PrefixFile]
    ) -> Iterator[tuple[PrefixFile, Parts]]:
        """Up to the first whose KV has left the prefix cache meanwhile."""
        for some in in_parts(files, _COPIED_AT_ONCE):
            copies = self._engine.between_steps(partial(_copy, scope, tokens, some)).result()
            for file, parts in zip(some, copies, strict=True):
                if parts is None:
                    return
                yield file, parts


def _used(file: PrefixFile, now: float) -> float:
    """The time of use that a file is given, so that a prefix is evicted from its end."""
    return now - _SECONDS_A_TOKEN * (file.end + (1 if file.has_state else 0))


def _exact_ends(scope: Scope, tokens: tuple[int, ...], size: int, runtime: Runtime) -> list[int]:
    """The last places from which a prefill could go on exactly, within `size` bytes. On the engine's thread."""
    config = runtime.pool.config
    states = _MOST_STATES if config.state_blocks else 1
    block_bytes = len(config.groups) * config.kv_bytes + _HEADER_BYTES_A_LAYER * (config.model.geometry.layers + 1)
    state_bytes = block_bytes + config.state_blocks * config.kv_bytes if config.state_blocks else 0
    ends: list[int] = []
    limit = max(0, size - states * state_bytes) // block_bytes * BLOCK_TOKENS
    while len(ends) < states:
        end = runtime.prefixes.match(scope, tokens[:limit], None).tokens
        if end < SHORTEST_SAVED_PREFIX:
            break
        ends.append(end)
        limit = end - 1
    return ends


def _copy(scope: Scope, tokens: tuple[int, ...], files: Sequence[PrefixFile], runtime: Runtime) -> list[Parts | None]:
    """On the engine's thread."""
    prefixes = runtime.prefixes
    copies: list[Parts | None] = []
    with prefixes.share_exact(scope, tokens[: files[-1].end]) as blocks:
        for file in files:
            if file.has_state or file.end % BLOCK_TOKENS:
                match = prefixes.match(scope, tokens[: file.end], None)
                with prefixes.share(match) as cache:
                    copies.append(copy_out(cache, file) if match.tokens == file.end else None)
            else:
                copies.append(copy_out(blocks, file) if file.end <= blocks.blocks.shape[1] * BLOCK_TOKENS else None)
    return copies
