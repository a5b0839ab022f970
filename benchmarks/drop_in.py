"""An unchanged LangChain app beside explicit `documents`, and the cost of matching, on a store of many segments.

python -m benchmarks.drop_in [--file questions.jsonl]
"""

import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import httpx
import typer
from langchain_core.prompts import ChatPromptTemplate
from langchain_openai import ChatOpenAI
from pydantic import SecretStr

from blender.loading.source import read_config
from blender.settings import DEFAULT_MODEL
from blender.tokenizer.tokenizer import Tokenizer
from service.child_server import child_server
from service.client import Client
from service.measure.benchmark.workload import make_rounds
from service.measure.questions.files import read_questions
from service.measure.questions.question import SYSTEM, Question, sample_questions
from service.prompts.builder import PromptBuilder
from service.prompts.layout import Finding
from service.prompts.matching import Matcher
from service.prompts.messages import Message
from storage.catalog.catalog import Catalog, SegmentRow
from storage.document import Document
from storage.keys import Scope, place_of
from storage.kv.disk import drop_page_cache

_TEACHING_ROUNDS = 3
_NEW_TOKENS = 16


def _fill(catalog: Catalog, texts: Iterable[str], count: int) -> None:
    """Passages without KV. They chain the real texts' word pairs, so that their phrases collide with prompts'."""
    following = defaultdict(list)
    words = [word for text in texts for word in text.split()]
    for word, after in pairwise([*words, words[0]]):
        following[word].append(after)
    chance = random.Random(0)

    def passage(number: int) -> tuple[Document, list[SegmentRow]]:
        chain = [chance.choice(words)]
        while len(chain) < 80:
            chain.append(chance.choice(following[chain[-1]] if len(chain) % 4 else words))
        return Document(" ".join(chain), str(number)), [SegmentRow(" ".join(chain), len(chain), f"{number:064x}")]

    for start in range(0, count, 10_000):
        catalog.put("app", "synthetic", [passage(number) for number in range(start, min(count, start + 10_000))])


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _matching_seconds(catalog: Catalog, builder: PromptBuilder, rounds: Sequence[Question]) -> float:
    """All that matching adds to building a prompt: the look-up, the comparing, and tokenising what was found."""
    rows = [(d, [SegmentRow(d.body[s.start : s.end], 1, "") for s in builder.cut(d.body)]) for d in rounds[0].documents]
    catalog.put("app", "real", rows)
    anchored = partial(catalog.passages.anchored, [place_of("app"), place_of("nothing learned")])
    finding = Finding(Matcher(anchored, lambda text: len(builder.encode(text))))
    added = []
    for question in rounds:
        build = partial(builder.chat, [Message(m.role, m.text) for m in question.messages()], Scope())
        added.append(_seconds(partial(build, finding)) - _seconds(build))
    return statistics.median(added)


def _ask_langchain(url: str, question: Question) -> tuple[float, str]:
    llm = ChatOpenAI(
        base_url=f"{url}/v1",
        api_key=SecretStr("app"),
        model=DEFAULT_MODEL,
        temperature=0,
        max_completion_tokens=_NEW_TOKENS,
    )
    chain = ChatPromptTemplate([("system", SYSTEM), ("user", "{context}\n\nQuestion: {question}")]) | llm
    context, started = "\n\n".join(document.body for document in question.documents), time.perf_counter()
    chunks = [(time.perf_counter(), c.text) for c in chain.stream({"context": context, "question": question.text})]
    return chunks[0][0] - started, "".join(text for _, text in chunks)


def _ask_explicitly(client: Client, mode: str, question: Question) -> tuple[float, str]:
    messages = [{"role": m.role, "content": m.content} for m in replace(question, documents=[]).messages()]
    documents = [{"id": document.id} for document in question.documents]
    answer = client.ask(
        {"messages": messages, "documents": documents, "blend": {"mode": mode}, "max_tokens": _NEW_TOKENS}
    )
    return answer.first_token_seconds, answer.text


def _wait_for_learning(url: str) -> None:
    def backlog() -> bool:
        lines = httpx.get(f"{url}/metrics", trust_env=False).text.splitlines()
        return any(line.startswith("kvblend:learning_backlog") and float(line.split()[-1]) for line in lines)

    while backlog():
        time.sleep(0.5)


def main(file: Path | None = None, segments: int = 100_000, tokens: int = 4000, repeats: int = 9) -> None:
    """Both ways run the same tokens, from disk, and take turns. They are two tenants, so neither has the other's KV."""
    questions = read_questions(file) if file else sample_questions(1)
    builder = PromptBuilder(Tokenizer(DEFAULT_MODEL), read_config(DEFAULT_MODEL).max_position_embeddings)
    rounds = make_rounds(questions, tokens, _TEACHING_ROUNDS + repeats, builder)
    with (
        tempfile.TemporaryDirectory(prefix="kvblend-bench-", dir=".") as folder,
        closing(Catalog(Path(folder))) as catalog,
    ):
        _fill(catalog, dict.fromkeys(d.text for question in questions for d in question.documents), segments)
        arguments = ["--store", folder, "--port", "0", "--memory-cache-size", "0"]
        arguments += ["--prefix-cache-size", "0"]  # an unchanged client cannot turn it off for itself
        arguments += ["--api-key", "app:app", "--api-key", "explicit:explicit"]
        with child_server(arguments) as server, closing(Client(server.url, "explicit")) as client:
            client.precompute(rounds[0].documents, "default")
            for question in rounds[:_TEACHING_ROUNDS]:
                _ask_langchain(server.url, question)
            ways = {
                "full": partial(_ask_explicitly, client, "full"),
                "documents": partial(_ask_explicitly, client, "auto"),
                "langchain": partial(_ask_langchain, server.url),
            }
            results = defaultdict(list)
            for question in rounds[_TEACHING_ROUNDS:]:
                for name, ask in ways.items():
                    _wait_for_learning(server.url)
                    drop_page_cache(Path(folder).glob("segments/*/*.safetensors"))
                    results[name].append(ask(question))
        matching = _matching_seconds(catalog, builder, rounds)

    times = {name: [seconds for seconds, _ in found] for name, found in results.items()}
    summary = {
        "first_token_seconds": {name: statistics.median(found) for name, found in times.items()},
        "runs": times,
        "share_of_speed_up": statistics.median(
            a / b for a, b in zip(times["documents"], times["langchain"], strict=True)
        ),
        "answers_equal_to_full": {
            name: sum(own[1] == full[1] for own, full in zip(found, results["full"], strict=True))
            for name, found in results.items()
        },
        "matching_seconds": matching,
        "matching_share_of_first_token": matching / statistics.median(times["langchain"]),
    }
    print(json.dumps(summary, indent=1))


if __name__ == "__main__":
    typer.run(main)
