"""Brings a query's segments up from the object store, before the engine hears of the query."""

import asyncio
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from blender.kvcache.segment_keys import SegmentKeys
from blender.method.report import Report
from blender.prompt import Prompt
from blender.settings import BlendSettings
from service.engine import EngineClient
from storage.kv.remote_tier import RemoteTier

_PATIENCE = 0.5  # under `auto`, as a share of the time that computing the segments in place would take


@dataclass(frozen=True)
class Fetched:
    keys: Collection[str] = ()
    seconds: float = 0

    def credit(self, segment_keys: SegmentKeys, prompt: Prompt, report: Report) -> Report:
        """The engine found these segments here, and knows nothing of the wait."""
        if not self.seconds:
            return report
        spans = [
            replace(done, source="remote")
            if done.source in ("disk", "memory") and segment_keys.key(prompt.scope_of(span), span.segment) in self.keys
            else done
            for span, done in zip(prompt.spans, report.spans, strict=True)
        ]
        return replace(report, spans=spans, timings=replace(report.timings, load=report.timings.load + self.seconds))


def segment_tokens(segment_keys: SegmentKeys, prompts: Sequence[Prompt]) -> dict[str, int]:
    """How many of the prompts' tokens each key could stand for."""
    return {
        segment_keys.key(prompt.scope_of(span), span.segment): len(span.matched)
        for prompt in prompts
        for span in prompt.spans
        if span.matched
    }


async def fetch(
    engine: EngineClient, remote: RemoteTier, prompts: Sequence[Prompt], settings: BlendSettings
) -> Fetched:
    """What comes too late is a miss for this query, and on the disk for the next."""
    if settings.is_exact:
        return Fetched()
    started, tokens = time.perf_counter(), segment_tokens(engine.info.segment_keys, prompts)
    if not (fetches := await asyncio.to_thread(remote.fetch, tokens)):
        return Fetched()
    in_place = engine.thread.compute_seconds(sum(tokens[key] for key in fetches), len(prompts[0].tokens) / 2)
    patience = _PATIENCE * in_place if settings.mode == "auto" else None
    await asyncio.wait(map(asyncio.wrap_future, fetches.values()), timeout=patience)
    return Fetched({key for key, one in fetches.items() if one.done() and one.result()}, time.perf_counter() - started)
