"""Runs a query on the engine and relays its answer to the event loop."""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

from blender.engine.sampling import Logits, log_probs
from blender.engine.scheduler import Request
from blender.method.report import Report
from blender.model.model import Model
from blender.prompt import Prompt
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
    conversation: str = ""
    """What all turns of a conversation have in common, and most other conversations do not."""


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
    """Yields the choices' deltas as they come, and then the ending. Closing it stops the work."""
    loop, loaded, closed = asyncio.get_running_loop(), engine.loaded, threading.Event()
    arrivals: asyncio.Queue[Delta | Exception] = asyncio.Queue()

    def send(arrival: Delta | Exception) -> None:
        with suppress(RuntimeError):  # the server has stopped
            loop.call_soon_threadsafe(arrivals.put_nowait, arrival)

    relays = [_Relay(loaded.blender.model, query, number, send, closed) for number in range(len(query.prompts))]

    def submit(*_: object) -> None:
        for prompt, relay in zip(query.prompts, relays, strict=True):
            loaded.scheduler.submit(Request(prompt, query.blend, query.sampling, query.choices, relay, closed))

    submitted, finishes = time.perf_counter(), list[Finish]()
    try:
        await engine.run(Priority.QUERY, submit)
        while len(finishes) < len(relays) * query.choices:
            if isinstance(arrival := await arrivals.get(), Exception):
                raise arrival
            finishes += [arrival.finish] if arrival.finish else []
            yield arrival
    finally:
        closed.set()
    reports, tokens = [report for relay in relays for report in relay.reports], sum(relay.tokens for relay in relays)
    first, last = min(relay.first_sent for relay in relays), max(relay.last_sent for relay in relays)
    waited = min(relay.begun for relay in relays) - submitted
    yield Ending(reports, finishes, tokens, waited, first - query.arrived, last - query.arrived)


@dataclass
class _Text:
    stream: TextStream
    parser: CallParser = field(default_factory=CallParser)
    stopped: bool = False


class _Relay:
    """Turns one prompt's tokens into deltas, on the engine's thread."""

    def __init__(
        self,
        model: Model,
        query: Query,
        number: int,
        send: Callable[[Delta | Exception], None],
        closed: threading.Event,
    ) -> None:
        self._model, self._query, self._send, self._closed = model, query, send, closed
        self._first_choice, before = (
            number * query.choices,
            query.prompts[number].tokens[-4:] if query.continues else (),
        )
        self._texts: dict[int, _Text] = defaultdict(lambda: _Text(TextStream(model.tokenizer, query.stops, before)))
        self.reports: list[Report] = []
        self.tokens = 0
        self.begun = self.first_sent = self.last_sent = 0.0

    def cancelled(self) -> bool:
        return self._closed.is_set()

    def begin(self) -> None:
        self.begun = time.perf_counter()

    def prefilled(self, report: Report) -> None:
        self.reports.append(report)

    def token(self, choice: int, token: int, logits: Logits) -> bool:
        text, query = self._texts[choice], self._query
        self.tokens += 1
        if token in self._model.stop_tokens and not query.sampling.ignore_eos:
            text.stopped = True
        else:
            ranked = [] if query.top_log_probs is None else log_probs(logits, token, query.top_log_probs)
            spelled = [(self._model.tokenizer.spelling(found), value) for found, value in ranked]
            self._emit(replace(self._delta(choice, text.stream.add(token)), log_probs=spelled))
            text.stopped = text.stream.stopped or (query.calls == "one" and text.parser.count > 0)
        return not text.stopped

    def end(self, choice: int) -> None:
        text = self._texts[choice]
        if not (last := self._delta(choice, text.stream.finish(), final=True)).is_empty:
            self._emit(last)
        stopped = text.stopped or text.stream.stopped
        self._emit(
            Delta(last.choice, finish="length" if not stopped else "tool_calls" if text.parser.count else "stop")
        )

    def fail(self, error: Exception) -> None:
        self._send(error)

    def _delta(self, choice: int, text: str, *, final: bool = False) -> Delta:
        if self._query.calls == "none":
            return Delta(self._first_choice + choice, text)
        return Delta(self._first_choice + choice, *self._texts[choice].parser.add(text, final=final))

    def _emit(self, delta: Delta) -> None:
        self.last_sent = time.perf_counter()
        self.first_sent = self.first_sent or self.last_sent
        self._send(delta)
