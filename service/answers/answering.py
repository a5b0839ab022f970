"""Runs a query on the engine and relays its answer to the event loop."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from blender.engine.request import Request
from blender.engine.runtime import ModelInfo
from blender.engine.sampling import Logits, log_probs
from blender.method.report import Report
from blender.prompt import Prompt
from blender.settings import BlendSettings, Rules, Sampling
from blender.tokenizer.template_habits import TAGS_OF
from service.answers.channel import Channel
from service.answers.reasoning import ReasoningParser, Thinking
from service.answers.text_stream import TextStream
from service.answers.tool_calls import Calling, Parser, ToolCall, parser_for
from service.engine import EngineClient
from service.errors import RequestError

Finish = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Parsing:
    """How an answer's text is read."""

    calling: Calling | None = None
    thinking: Thinking | None = None
    """None leaves a thinking block in the text."""
    continues: bool = False
    """Whether the answer continues the prompt's text, and so keeps a leading space."""


@dataclass(frozen=True)
class Query:
    prompts: Sequence[Prompt]
    blend: BlendSettings
    sampling: Sampling
    stops: Sequence[str]
    choices: int
    """For each prompt."""
    top_log_probs: int | None
    rules: Rules
    parsing: Parsing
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
    reasoning: str = ""

    @property
    def is_empty(self) -> bool:
        return not (self.text or self.reasoning or self.calls or self.log_probs or self.finish)


@dataclass(frozen=True)
class Ending:
    reports: list[Report]
    """One for each prompt."""
    finishes: list[Finish]
    tokens: int
    queue_seconds: float
    first_token_seconds: float
    seconds: float
    reasoning_tokens: int


async def answer(
    engine: EngineClient, query: Query, send_timeout: float, done: Callable[[], object]
) -> AsyncGenerator[Delta | Ending]:
    """Yields the choices' deltas as they come, and then the ending. Closing it stops the work.

    So does a delta that the caller holds for `send_timeout` seconds. `done` is called, perhaps more than once, when the
    engine has no more to do for it, which may be long before the last delta is read.
    """
    channel = Channel[Delta](engine.thread.wake)
    relay, finishes = _Relay(engine.info, query, channel, done), list[Finish]()

    def drop() -> None:
        message = f"The stream was not read for {send_timeout:g} s (--send-timeout-seconds)."
        channel.close(RequestError(message, status=408, code="stream_not_read"))
        done()

    restriction = (
        await asyncio.to_thread(engine.info.restrictor.restrict, query.rules) if query.rules.restrict else None
    )
    submitted, loop = time.perf_counter(), asyncio.get_running_loop()
    engine.thread.submit(Request(list(query.prompts), query.blend, query.sampling, query.choices, relay, restriction))
    try:
        while len(finishes) < len(query.prompts) * query.choices:
            delta = await channel.receive()
            finishes += [delta.finish] if delta.finish else []
            timer = loop.call_later(send_timeout, drop)
            try:
                yield delta
            finally:
                timer.cancel()
    finally:
        channel.close()
    reports = [report for _, report in sorted(relay.reports.items())]
    times = (relay.begun - submitted, relay.first_sent - query.arrived, relay.last_sent - query.arrived)
    yield Ending(reports, finishes, relay.tokens, *times, relay.reasoning_tokens)


@dataclass
class _Text:
    stream: TextStream
    thoughts: ReasoningParser
    parser: Parser | None
    stopped: bool = False

    @property
    def calls(self) -> int:
        return self.parser.count if self.parser else 0


class _Relay:
    """Turns a request's tokens into deltas, on the engine's thread."""

    def __init__(self, model: ModelInfo, query: Query, channel: Channel[Delta], done: Callable[[], object]) -> None:
        self._model, self._query, self._channel, self._done = model, query, channel, done
        self._texts: dict[int, _Text] = {}
        self._unfinished = len(query.prompts) * query.choices
        self.reports: dict[int, Report] = {}
        self.tokens = self.reasoning_tokens = 0
        self.begun = self.first_sent = self.last_sent = 0.0

    @property
    def cancelled(self) -> bool:
        return self._channel.closed

    @property
    def paused(self) -> bool:
        return self._channel.is_full

    def begin(self) -> None:
        self.begun = self.begun or time.perf_counter()

    def prefilled(self, prompt: int, report: Report) -> None:
        query, self.reports[prompt] = self._query, report
        before, calling = query.prompts[prompt].tokens[-4:] if query.parsing.continues else (), query.parsing.calling
        tags = TAGS_OF[calling.form] if calling and calling.form != "bare" else ()
        for choice in range(prompt * query.choices, (prompt + 1) * query.choices):
            stream = TextStream(self._model.tokenizer, query.stops, before, tags, query.rules.min_tokens)
            self._texts[choice] = _Text(
                stream, ReasoningParser(query.parsing.thinking), parser_for(calling) if calling else None
            )

    def token(self, choice: int, token: int, logits: Logits) -> bool:
        text, query, calling = self._texts[choice], self._query, self._query.parsing.calling
        self.tokens += 1
        if token in query.rules.ends:
            text.stopped = True
        else:
            ranked = [] if query.top_log_probs is None else log_probs(logits, token, query.top_log_probs)
            spelled = [(self._model.tokenizer.spelling(found), value) for found, value in ranked]
            was_thinking = text.thoughts.is_inside
            self._emit(replace(self._delta(choice, text.stream.add(token)), log_probs=spelled))
            self.reasoning_tokens += was_thinking or text.thoughts.is_inside
            text.stopped = text.stream.stopped or bool(text.calls and calling and not calling.parallel)
        return not text.stopped

    def end(self, choice: int, *, sparse: bool) -> None:
        text, prompt = self._texts[choice], choice // self._query.choices
        if sparse:
            self.reports[prompt] = replace(self.reports[prompt], exact=False)
        if not (last := self._delta(choice, text.stream.finish(), final=True)).is_empty:
            self._emit(last)
        stopped = text.stopped or text.stream.stopped
        self._emit(Delta(last.choice, finish="length" if not stopped else "tool_calls" if text.calls else "stop"))
        self._unfinished -= 1
        if not self._unfinished:
            self._channel.call(self._done)

    def fail(self, error: Exception) -> None:
        self._channel.send(error)
        self._channel.call(self._done)

    def _delta(self, choice: int, text: str, *, final: bool = False) -> Delta:
        own = self._texts[choice]
        reasoning, text = own.thoughts.add(text, final=final)
        text, calls = own.parser.add(text, final=final) if own.parser else (text, [])
        return Delta(choice, text, calls, reasoning=reasoning)

    def _emit(self, delta: Delta) -> None:
        self.last_sent = time.perf_counter()
        self.first_sent = self.first_sent or self.last_sent
        self._channel.send(delta)
