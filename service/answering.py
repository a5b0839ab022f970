"""Runs a query on the engine and relays its text to the event loop."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Literal

from blender.blender import Blender
from blender.decoding import decode
from blender.model.runner import Pulse
from blender.prompt import Prompt
from blender.report import Report
from blender.settings import BlendSettings, Sampling
from service.engine import Engine, Priority
from service.text_stream import TextStream


@dataclass(frozen=True)
class Query:
    prompt: Prompt
    blend: BlendSettings
    sampling: Sampling
    stops: Sequence[str]
    arrived: float
    """By `time.perf_counter`."""


@dataclass(frozen=True)
class Ending:
    reason: Literal["stop", "length"]
    tokens: int
    report: Report
    queue_seconds: float
    first_token_seconds: float


async def answer(engine: Engine, query: Query) -> AsyncGenerator[str | Ending]:
    """Yields a piece of text for each token, which may be empty, and then the ending. Closing it stops the work."""
    loop = asyncio.get_running_loop()
    pieces: asyncio.Queue[str | None] = asyncio.Queue()

    def work(blender: Blender, pulse: Pulse) -> Ending:
        model, waited = blender.model, time.perf_counter() - submitted
        prefill = blender.prefill(query.prompt, query.blend, pulse)
        text, times, ended = TextStream(model.tokenizer, query.stops), [], False
        for token, _ in decode(model, prefill.cache, len(query.prompt.tokens), prefill.logits, query.sampling, pulse):
            times.append(time.perf_counter())
            ended = token in model.stop_tokens
            loop.call_soon_threadsafe(pieces.put_nowait, "" if ended else text.add(token))
            if text.stopped:
                break
        loop.call_soon_threadsafe(pieces.put_nowait, text.finish())
        reason: Literal["stop", "length"] = "stop" if ended or text.stopped else "length"
        return Ending(reason, len(times), prefill.report, waited, times[0] - query.arrived)

    with engine.admission(readmitted=True):
        submitted = time.perf_counter()
        task = asyncio.ensure_future(engine.run(Priority.QUERY, work))
        task.add_done_callback(lambda _: pieces.put_nowait(None))
        try:
            while (piece := await pieces.get()) is not None:
                yield piece
            yield task.result()
        finally:
            task.cancel()
