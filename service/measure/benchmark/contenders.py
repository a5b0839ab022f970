"""What a benchmark times: kvblend's ways to the first token, stock transformers, and other servers."""

import logging
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from multiprocessing import get_context
from multiprocessing.managers import BaseManager
from pathlib import Path
from typing import Any

from service.client import Client, TimedAnswer
from service.measure.benchmark.stock import load_stock
from service.measure.questions.question import Question
from service.prompts.builder import PromptBuilder
from storage.allocator import keep_freed_memory
from storage.document import Document
from storage.errors import UserError
from storage.kv.disk import drop_page_cache

COLLECTION = "bench"
WARM_UP = "warm-up"
_NEW_TOKENS = 16
_TRIAL_TOKENS = 512

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Timing:
    first_token_seconds: float
    tokens_per_second: float | None
    cached_tokens: int | None = None
    ratio: float | None = None


@dataclass(frozen=True)
class Contender:
    name: str
    time: Callable[[Question], Timing]
    pid: int | None
    warm: bool = False
    """Whether it is first given the documents in another order, untimed, to fill its caches."""

    def peak_memory(self) -> int | None:
        """Its process's highest resident size so far, where Linux reports it."""
        status = Path(f"/proc/{self.pid}/status")
        if not status.exists():
            return None
        found = re.search(r"VmHWM:\s*(\d+) kB", status.read_text())
        return int(found[1]) * 1024 if found else None


def salt_of(documents: Sequence[Document]) -> str:
    """Keeps each length's KV apart, so that its precompute is timed whole though it shares documents with another."""
    return str(sum(len(document.text) for document in documents))


def _timing(answer: TimedAnswer) -> Timing:
    details = (answer.last_chunk.get("usage") or {}).get("prompt_tokens_details") or {}
    ratio = answer.last_chunk.get("blend", {}).get("ratio")
    return Timing(
        first_token_seconds=answer.first_token_seconds,
        tokens_per_second=answer.tokens_per_second,
        cached_tokens=details.get("cached_tokens"),
        ratio=ratio,
    )


def own(name: str, client: Client, pid: int, store: Path, blend: dict[str, Any], source: str) -> Contender:
    """A kvblend server. `source` is where every segment must come from for the time to count."""

    def time(question: Question) -> Timing:
        drop_page_cache(store.glob("segments/*/*.safetensors"))
        bare = replace(question, documents=[]).messages()
        messages = [{"role": message.role, "content": message.content} for message in bare]
        documents = [{"id": document.id} for document in question.documents]
        request = {"collection": COLLECTION, "cache_salt": salt_of(question.documents), "documents": documents}
        options = blend | {"prefix_cache": False}
        answer = client.ask({"messages": messages, "blend": options, "max_tokens": _NEW_TOKENS, **request})
        sources = {segment["source"] for segment in answer.last_chunk["blend"]["segments"]}
        if sources != {source} and question.id != WARM_UP and answer.last_chunk["blend"]["reused_tokens"]:
            raise UserError(f"{name}: the KV came from {', '.join(sorted(sources))}, so the time would mislead.")
        return _timing(answer)

    return Contender(name, time, pid, warm=source == "memory")


def peer(client: Client) -> Contender:
    model = client.model()

    def time(question: Question) -> Timing:
        messages = [{"role": message.role, "content": message.text} for message in question.messages()]
        return _timing(client.ask({"model": model, "messages": messages, "max_tokens": _NEW_TOKENS}))

    return Contender(f"peer {Path(model).name} at {client.url}", time, pid=None, warm=True)


class _StockProcess(BaseManager):
    """Gives stock transformers a process of its own, as the servers have."""


_StockProcess.register("Stock", load_stock)


def stock(model: str, device: str, builder: PromptBuilder, trial: Sequence[int], stack: ExitStack) -> Contender:
    """Tries each dtype on the first of the `trial` tokens, and keeps the quickest."""
    candidates = {}
    dtypes = ("float32", "bfloat16") if device == "cpu" else ("bfloat16", "float16")
    for dtype in dtypes:
        process: Any = _StockProcess(ctx=get_context("spawn"))
        process.start(keep_freed_memory)  # it gains as much from this as kvblend does
        stack.enter_context(process)
        loaded = process.Stock(model, device, dtype)
        seconds = min(loaded.time(trial[:_TRIAL_TOKENS], 1)[0] for _ in range(2))
        log.info("Stock transformers in %s: %.2f s for the trial prefill", dtype, seconds)
        candidates[seconds] = (dtype, loaded, process)
    dtype, loaded, _ = candidates.pop(min(candidates))
    for _, _, process in candidates.values():
        process.shutdown()

    def time(question: Question) -> Timing:
        return Timing(*loaded.time(question.prompt(builder).tokens, _NEW_TOKENS))

    return Contender(f"stock transformers, {dtype}", time, loaded.pid())
