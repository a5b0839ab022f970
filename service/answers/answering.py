"""Runs a query on the engine and relays its answer to the event loop."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from blender.engine.auditor import AuditOrder
from blender.engine.request import Request
from blender.kvcache.prefix_files import SavedPrefix
from blender.method.report import Report
from blender.prompt import Prompt
from blender.settings import BlendSettings, Rules, Sampling
from blender.specs import BLOCK_TOKENS
from blender.tokenizer.template_habits import HARMONY_TAGS
from blender.tokenizer.tokenizer import Tokenizer
from service.answers.parsing import Parsing
from service.answers.relay import End, Event, Relay
from service.answers.text_stream import TextStream
from service.answers.tool_calls import ToolCall
from service.citations.sources import Citation
from service.engine import EngineClient
from service.errors import RequestError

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
    rules: Rules
    parsing: Parsing
    arrived: float
    """By `time.perf_counter`."""
    conversation: str = ""
    """What all turns of a conversation have in common, and most other conversations do not."""
    collection: str = ""
    """The one whose budget it has, and whose audits it counts for."""
    may_be_learned: bool = True
    deletions: int = 0
    """How many its tenant had had before its prompts were built."""


@dataclass(frozen=True)
class PromptTokens:
    tokens: int
    cached: int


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
    stop: str | None = None
    """With `finish`, the stop string that has ended it."""
    prompt_size: PromptTokens | None = None
    """Only a query's first delta has it."""
    citations: Sequence[Citation] = ()
    """Those of the sentences that are now known to have ended."""
    refusal: str = ""
    """Why the model did not run. It comes with `finish`, as a choice's only delta."""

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
    engine: EngineClient, query: Query, send_timeout: float, done: Callable[[], object], audit: AuditOrder | None
) -> AsyncGenerator[Delta | Ending]:
    """Yields the choices' deltas as they come, and then the ending. Closing it stops the work.

    So does a delta that the caller holds for `send_timeout` seconds. `done` is called, perhaps more than once, when the
    engine has no more to do for it, which may be long before the last delta is read.
    """
    info, readers, finishes = engine.info, dict[int, _Reader](), list[Finish]()

    def read(event: Event) -> list[Delta]:
        if event.choice not in readers:
            readers[event.choice] = _Reader(info.tokenizer, query, event.choice)
        deltas = (reader := readers[event.choice]).read(event)
        if reader.is_cut:
            relay.stop(event.choice, reader.tokens)
        return deltas

    relay = Relay(engine.thread.wake, (len(query.prompts), query.choices), query.top_log_probs, read, done)

    def drop() -> None:
        message = f"The stream was not read for {send_timeout:g} s (--send-timeout-seconds)."
        relay.close(RequestError(message, status=408, code="stream_not_read"))
        done()

    restriction = await asyncio.to_thread(info.rules_compiler.restrict, query.rules) if query.rules.restrict else None
    saved = await _saved_prefixes(engine, query.prompts)
    submitted, loop = time.perf_counter(), asyncio.get_running_loop()
    prompts, ends = list(query.prompts), query.rules.ends
    request = Request(prompts, query.blend, query.sampling, query.choices, relay, restriction, ends, audit, saved)
    engine.thread.submit(request)
    size = None
    try:
        while len(finishes) < len(query.prompts) * query.choices:
            delta = await relay.receive()
            if size is None:
                first = delta.choice // query.choices
                size = PromptTokens(len(prompts[first].tokens), relay.reports[first].cached_tokens)
                delta = replace(delta, prompt_size=size)
            finishes += [delta.finish] if delta.finish else []
            timer = loop.call_later(send_timeout, drop)
            try:
                yield delta
            finally:
                timer.cancel()
    finally:
        relay.close()
    reports = [report for _, report in sorted(relay.reports.items())]
    times = (relay.begun - submitted, relay.first_sent - query.arrived, relay.last_sent - query.arrived)
    tokens, thought = sum(one.tokens for one in readers.values()), sum(one.reasoning_tokens for one in readers.values())
    yield Ending(reports, finishes, tokens, *times, thought)


async def _saved_prefixes(engine: EngineClient, prompts: Sequence[Prompt]) -> dict[int, SavedPrefix]:
    """By their prompts' indices."""
    long = {index: prompt for index, prompt in enumerate(prompts) if len(prompt.tokens) > BLOCK_TOKENS}
    if not long:
        return {}
    find = engine.thread.saved_prefix
    found = await asyncio.to_thread(lambda: {index: find(one.scope, one.tokens) for index, one in long.items()})
    return {index: saved for index, saved in found.items() if saved.blocks}


class _Reader:
    """Turns a choice's tokens into deltas. The engine may have sent some more before it hears that they are cut."""

    def __init__(self, tokenizer: Tokenizer, query: Query, choice: int) -> None:
        self._tokenizer, self._ends, self._choice = tokenizer, query.rules.ends, choice
        prompt = query.prompts[choice // query.choices]
        self._call_mark = prompt.call_mark
        before = prompt.tokens[-4:] if query.parsing.continues else ()
        calling = query.parsing.calling
        tags = calling.tags if calling else ()
        if query.parsing.channels:
            tags = HARMONY_TAGS
        self._stream = TextStream(tokenizer, query.stops, before, tags, query.rules.min_tokens)
        self._parser = query.parsing.parser(tokenizer.think_tags)
        self._one_call = bool(calling and not calling.parallel)
        self.tokens = self.reasoning_tokens = 0

    @property
    def is_cut(self) -> bool:
        """By a stop string, or by the one call that is allowed."""
        return bool(self._stream.stopped) or (self._one_call and self._parser.count > 0)

    def read(self, event: Event) -> list[Delta]:
        if isinstance(event, End):
            was_cut, last = self.is_cut, self._delta(self._stream.finish(), final=True)
            reason = "stop" if was_cut or self._stream.stopped else event.reason
            finish = Delta(
                self._choice,
                finish="tool_calls" if reason == "stop" and self._parser.count else reason,
                stop=self._stream.stopped,
            )
            return [finish] if last.is_empty else [last, finish]
        if self.is_cut:
            return []
        self.tokens += 1
        if event.token in self._ends:
            return []
        was_thinking, delta = self._parser.is_inside, self._delta(self._stream.add(event.token))
        self.reasoning_tokens += was_thinking or self._parser.is_inside
        return [replace(delta, log_probs=[(self._tokenizer.spelling(token), own) for token, own in event.log_probs])]

    def _delta(self, text: str, *, final: bool = False) -> Delta:
        reasoning, text, calls = self._parser.add(text, final=final)
        return Delta(self._choice, text, [call.marked(self._call_mark) for call in calls], reasoning=reasoning)
