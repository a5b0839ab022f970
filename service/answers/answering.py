"""Runs a query on the engine and relays its answer to the event loop."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from blender.blender import Blender, Prefill
from blender.decoding import decode, log_probs
from blender.model.model import Model
from blender.model.runner import Pulse
from blender.prompt import Prompt
from blender.report import Report
from blender.settings import BlendSettings, Sampling
from service.answers.text_stream import TextStream
from service.answers.tool_calls import CallParser, ToolCall
from service.engine import Engine, Priority

Finish = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Query:
    prompts: Sequence[Prompt]
    blend: BlendSettings
    sampling: Sampling
    stops: Sequence[str]
    choices: int
    """For each prompt."""
    top_log_probs: int | None
    calls: Literal["none", "one", "many"]
    continues: bool
    """Whether the answer continues the prompt's text, and so keeps a leading space."""
    arrived: float
    """By `time.perf_counter`."""


@dataclass(frozen=True)
class Delta:
    """What a token adds to a choice. The text may be empty, and a choice's last delta has its `finish`."""

    choice: int
    text: str = ""
    calls: Sequence[ToolCall] = ()
    log_probs: Sequence[tuple[bytes, float]] = ()
    """The token's, and then the likeliest tokens'."""
    finish: Finish | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.text or self.calls or self.log_probs or self.finish)


@dataclass(frozen=True)
class Ending:
    reports: list[Report]
    """One for each prompt."""
    finishes: list[Finish]
    tokens: int
    queue_seconds: float
    first_token_seconds: float
    seconds: float


async def answer(engine: Engine, query: Query) -> AsyncGenerator[Delta | Ending]:
    """Yields each choice's deltas, one choice after another, and then the ending. Closing it stops the work."""
    loop = asyncio.get_running_loop()
    deltas: asyncio.Queue[Delta | None] = asyncio.Queue()
    times: list[float] = []
    finishes: list[Finish] = []

    def send(delta: Delta) -> None:
        times.append(time.perf_counter() - query.arrived)
        finishes.extend([delta.finish] if delta.finish else [])
        loop.call_soon_threadsafe(deltas.put_nowait, delta)

    def work(blender: Blender, pulse: Pulse) -> Ending:
        waited, reports, tokens = time.perf_counter() - submitted, [], 0
        for prompt in query.prompts:
            prefill = blender.prefill(prompt, query.blend, pulse)
            for _ in range(query.choices):  # each writes over the last one's KV, behind the prompt's
                chosen = _generate(blender.model, prefill, prompt, query, len(finishes), send, pulse)
                tokens += len(chosen)
            blender.keep_turn(prompt, query.blend, prefill, chosen[:-1])
            reports.append(prefill.report)
        return Ending(reports, finishes, tokens, waited, times[0], times[-1])

    with engine.admission(readmitted=True):
        submitted = time.perf_counter()
        task = asyncio.ensure_future(engine.run(Priority.QUERY, work))
        task.add_done_callback(lambda _: deltas.put_nowait(None))
        try:
            while (delta := await deltas.get()) is not None:
                yield delta
            yield task.result()
        finally:
            task.cancel()


def _generate(
    model: Model,
    prefill: Prefill,
    prompt: Prompt,
    query: Query,
    choice: int,
    send: Callable[[Delta], None],
    pulse: Pulse,
) -> list[int]:
    """Sends one choice's deltas, and returns its tokens."""
    stream = TextStream(model.tokenizer, query.stops, prompt.tokens[-4:] if query.continues else ())
    parser, tokens = CallParser(), []
    seed = query.sampling.seed
    sampling = replace(query.sampling, seed=None if seed is None else seed + choice % query.choices)

    def delta(text: str, *, final: bool = False) -> Delta:
        return Delta(choice, text) if query.calls == "none" else Delta(choice, *parser.add(text, final=final))

    stopped = False
    for token, logits in decode(model, prefill.cache, len(prompt.tokens), prefill.logits, sampling, pulse):
        tokens.append(token)
        if stopped := token in model.stop_tokens:
            break
        ranked = [] if query.top_log_probs is None else log_probs(logits, token, query.top_log_probs)
        spelled = [(model.tokenizer.spelling(found), value) for found, value in ranked]
        send(replace(delta(stream.add(token)), log_probs=spelled))
        if stopped := stream.stopped or (query.calls == "one" and parser.count > 0):
            break
    if not (last := delta(stream.finish(), final=True)).is_empty:
        send(last)
    send(
        Delta(choice, finish="length" if not (stopped or stream.stopped) else "tool_calls" if parser.count else "stop")
    )
    return tokens
