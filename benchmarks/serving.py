"""Many clients at once, over HTTP.

python -m benchmarks.serving decode
python -m benchmarks.serving rag questions.jsonl --peer-url http://127.0.0.1:8091
"""

import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import typer

from blender.loading.source import read_config
from blender.settings import DEFAULT_MODEL
from blender.tokenizer.tokenizer import Tokenizer
from service.child_server import child_server
from service.client import Client
from service.measure.benchmark.workload import make_rounds
from service.measure.questions.files import read_questions
from service.measure.questions.question import Question, sample_questions
from service.prompts.builder import PromptBuilder

app = typer.Typer(add_completion=False)


@contextmanager
def _server(model: str) -> Iterator[Client]:
    with (
        tempfile.TemporaryDirectory(dir=".") as store,
        child_server(["--model", model, "--store", store, "--port", "0", "--no-learn"], log=len) as server,
        closing(Client(server.url)) as client,
    ):
        yield client


def _builder(model: str) -> PromptBuilder:
    return PromptBuilder(Tokenizer(model), read_config(model).max_position_embeddings)


def _pasted(question: Question) -> list[dict[str, str]]:
    return [{"role": message.role, "content": message.text} for message in question.messages()]


def _token_times(url: str, body: dict[str, Any]) -> list[float]:
    """With log probabilities, every token has a chunk of its own."""
    body = body | {"stream": True, "temperature": 0, "logprobs": True, "ignore_eos": True}
    with httpx.stream("POST", f"{url}/v1/chat/completions", json=body, timeout=None, trust_env=False) as response:
        return [time.perf_counter() for line in response.raise_for_status().iter_lines() if '"logprob"' in line]


@app.command()
def decode(model: str = DEFAULT_MODEL, clients: int = 8, repeats: int = 2, url: list[str] | None = None) -> None:
    """500-token prompts and 128-token answers. Tokens count from when the last prefill has ended.

    Each `--url` is a running server to use instead, such as another build. They take turns on the same prompts.
    """
    questions = iter(make_rounds(sample_questions(1), 500, repeats * (clients + 1), _builder(model)))
    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack, ThreadPoolExecutor(clients) as pool:
        urls = url or [stack.enter_context(_server(model)).url]
        for turn, count in enumerate([1, clients] * repeats):
            bodies = [{"messages": _pasted(next(questions)), "max_tokens": 128} for _ in range(count)]
            for one in urls[:: -1 if turn // 2 % 2 else 1]:
                sent, streams = time.perf_counter(), list(pool.map(partial(_token_times, one), bodies))
                start, end = max(times[0] for times in streams), max(times[-1] for times in streams)
                own = figures[f"{count} at {one}"]
                own["first_token_seconds"].append(statistics.fmean(times[0] - sent for times in streams))
                own["tokens_per_second"].append(sum(at > start for times in streams for at in times) / (end - start))
    print(json.dumps(figures))


def _load(ask: Callable[[Question], Any], questions: Sequence[Question], clients: int) -> dict[str, float]:
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(ask, questions))
    return {
        "requests_per_minute": 60 * len(questions) / (time.perf_counter() - started),
        "median_first_token_seconds": statistics.median(answer.first_token_seconds for answer in answers),
        "mean_answer_tokens": statistics.fmean(answer.last_chunk["usage"]["completion_tokens"] for answer in answers),
    }


@app.command()
def rag(
    file: Path, model: str = DEFAULT_MODEL, peer_url: str | None = None, clients: int = 4, requests: int = 16
) -> None:
    """4,000 tokens drawn in random order from 8,000, and 32-token answers. A peer gets two requests a client."""
    builder, chance = _builder(model), random.Random(0)
    rounds = make_rounds(read_questions(file), 8000, 2 * requests + 1, builder)

    def drawn(question: Question) -> Question:
        question = replace(question, documents=chance.sample(question.documents, len(question.documents)))
        while len(question.prompt(builder).tokens) > 4080:
            question = replace(question, documents=question.documents[1:])
        return question

    warm_up, *questions = map(drawn, rounds)
    short = make_rounds(sample_questions(1), 500, 1, builder)[0]
    results: dict[str, Any] = {"prompt_tokens": statistics.fmean(len(q.prompt(builder).tokens) for q in questions)}

    def ask(client: Client, fields: dict[str, Any], question: Question) -> Any:
        return client.ask({"messages": _pasted(question), "max_tokens": 32, "ignore_eos": True} | fields)

    with _server(model) as client, closing(Client(peer_url or client.url)) as peer:
        client.precompute(rounds[0].documents, "default")
        ask(client, {}, warm_up)
        results["kvblend"] = _load(partial(ask, client, {}), questions[:requests], clients)
        full = {"blend": {"mode": "full", "prefix_cache": False}}
        results["mode: full"] = _load(partial(ask, client, full), questions[:requests], clients)
        results["kvblend again"] = _load(partial(ask, client, {}), questions[requests:], clients)
        results["single stream"] = {"kvblend": ask(client, {"max_tokens": 64}, short).tokens_per_second}
        if peer_url:
            results["single stream"]["peer"] = ask(peer, {"max_tokens": 64}, short).tokens_per_second
            results["peer"] = _load(partial(ask, peer, {}), questions[: 2 * clients], clients)
    print(json.dumps(results))


if __name__ == "__main__":
    app()
