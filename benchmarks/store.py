"""Precompute's rate, a job's cost to queries, and how the store scales.

python -m benchmarks.store rate|job [--file questions.jsonl]
python -m benchmarks.store memory --model TINY_MODEL
python -m benchmarks.store scale
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import torch
import typer

from blender.kvcache.block_table import BlockTable
from blender.loading.checkpoint import Checkpoint
from blender.runner import extend
from blender.settings import DEFAULT_MODEL, ModelSettings
from blender.work import finish
from service.child_server import KVBLEND, child_server
from service.client import Client
from service.ingestion.batch.local import LocalTarget
from service.ingestion.stores import apply_settings
from service.measure.benchmark.stock import load_stock
from service.measure.questions.files import read_questions
from service.measure.questions.question import sample_documents
from storage.allocator import keep_freed_memory
from storage.catalog.catalog import Catalog, SegmentRow
from storage.document import Document
from storage.keys import Scope, segment_key
from storage.kv.disk import drop_page_cache
from storage.kv.loading import Loading
from storage.kv.segment import LayerShape, SegmentKV, SegmentShape
from storage.kv.segment_file import serialize
from storage.kv.segment_store import SegmentStore

app = typer.Typer(add_completion=False)


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _documents(file: Path | None) -> list[Document]:
    found = [d for question in read_questions(file) for d in question.documents] if file else sample_documents()
    return [Document(text, str(number)) for number, text in enumerate(dict.fromkeys(d.body for d in found))]


@app.command()
def rate(file: Path | None = None, model: str = DEFAULT_MODEL, rounds: int = 4, each: int = 6) -> None:
    """From text to a committed document, beside a prefill of each segment alone. The three take turns."""
    documents, bare, stock = _documents(file), Checkpoint.load(model).build(), load_stock(model, "cpu", "bfloat16")
    tokens, seconds = 0, dict.fromkeys(["precompute", "bare prefill", "stock transformers"], 0.0)
    with tempfile.TemporaryDirectory(dir=".") as folder, closing(Catalog(Path(folder))) as catalog:
        target = LocalTarget(catalog, ModelSettings(model), Scope(), "bench")

        def store(some: list[Document]) -> None:
            target.store(some)
            target.fill(some, lambda _: None)

        store([Document("This computes the lead-in.", "first")])
        stock.time([0] * 64, 1)
        for group in (documents[at * each : (at + 1) * each] for at in range(rounds)):
            seconds["precompute"] += _seconds(partial(store, group))
            for segment in (found.tokens for document in group for found in target.writer.prompts.cut(document)):
                seconds["bare prefill"] += _seconds(
                    partial(finish, extend(BlockTable.alone(bare, len(segment)), segment, 0))
                )
                seconds["stock transformers"] += stock.time(segment, 1)[0]
                tokens += len(segment)
    print(json.dumps({"tokens": tokens, "tokens_per_second": {name: tokens / s for name, s in seconds.items()}}))


@app.command()
def job(file: Path | None = None, model: str = DEFAULT_MODEL, repeats: int = 7) -> None:
    """The first token with and without a running job, in turns."""
    documents, chance = _documents(file), random.Random(0)
    times: dict[str, list[float]] = {"idle": [], "job": []}
    with (
        tempfile.TemporaryDirectory(dir=".") as folder,
        child_server(["--model", model, "--store", folder, "--port", "0", "--no-learn"], log=len) as server,
        closing(Client(server.url)) as client,
    ):
        client.precompute(asked := documents[:7], "default")

        def first_token() -> float:
            named = [{"id": document.id} for document in chance.sample(asked, len(asked))]
            question = [{"role": "user", "content": "What does the first text say?"}]
            return client.ask({"messages": question, "documents": named, "max_tokens": 1}).first_token_seconds

        first_token()
        for turn in range(repeats):
            times["idle"].append(first_token())
            work = {"documents": [d.text for d in documents[:50]], "collection": "job", "cache_salt": str(turn)}
            name = client.call("/v1/documents", work | {"wait": False})["id"]
            time.sleep(1 + chance.random())
            times["job"].append(first_token())
            if client.call(f"/v1/jobs/{name}")["status"] != "running":
                raise SystemExit("The job ended too soon.")
            client.call(f"/v1/jobs/{name}/cancel", {})
            time.sleep(0.5)
    ratios = sorted(busy / idle for idle, busy in zip(*times.values(), strict=True))
    print(json.dumps({name: statistics.median(found) for name, found in times.items()} | {"ratios": ratios}))


@app.command()
def memory(model: str = DEFAULT_MODEL) -> None:
    """The peak resident size of `kvblend precompute`."""
    words, chance, peaks = " ".join(d.text for d in sample_documents()).split(), random.Random(0), {}
    for count in (1000, 10_000):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            rows = (json.dumps({"text": " ".join(chance.choices(words, k=20))}) for _ in range(count))
            (corpus := Path(folder, "corpus.jsonl")).write_text("\n".join(rows))
            arguments = ["precompute", str(corpus), "--store", f"{folder}/store", "--model", model]
            process = subprocess.Popen([*KVBLEND, *arguments], stdout=sys.stderr)
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                raise SystemExit("The batch failed.")
            peaks[count] = usage.ru_maxrss * 1024
    print(json.dumps({"peak_bytes": peaks}))


_TINY = SegmentShape((LayerShape(planes=2, heads=1, width=16),) * 2, tokens=8, digest_tokens=1, dtype=torch.int8)


def _key(number: int) -> str:
    return segment_key("model", "recipe", "int8", Scope(), [number])


def _fill(folder: Path, count: int) -> None:
    """The files are written without fsync, which would take most of the time."""
    segment = SegmentKV.blank(_TINY)
    with closing(Catalog(folder)) as catalog:
        for start in range(0, count, 1000):
            keys = {number: _key(number) for number in range(start, start + 1000)}
            with catalog.disk.changing(keys.values()):
                for key in keys.values():
                    catalog.disk.path(key).parent.mkdir(parents=True, exist_ok=True)
                    catalog.disk.path(key).write_bytes(serialize(key, segment))
            rows = [SegmentRow(f"segment {number}", 8, key) for number, key in keys.items()]
            entries = [(Document("text", str((start + at) // 10)), rows[at : at + 10]) for at in range(0, 1000, 10)]
            catalog.put("t", "c", entries)


def _start_and_look_up(folder: Path, count: int, number: int) -> tuple[float, float]:
    started = time.perf_counter()
    with closing(Catalog(folder)) as catalog:
        apply_settings(catalog, "int8", None)
        catalog.learned.trim(1 << 30)
        catalog.jobs.start_step()
        start_up, store = time.perf_counter() - started, SegmentStore(catalog.disk, 0)
        keys = [_key(10 * (document := number % (count // 10)) + at) for at in range(10)]
        drop_page_cache(map(catalog.disk.path, keys))
        started = time.perf_counter()
        catalog.get("t", "c", [str(document)])
        found = {key: _TINY for key in keys if store.locate(key) == "disk"}
        with Loading(store, found, [list(SegmentKV.blank(_TINY).parts())]) as loading:
            loading.finish()
        return start_up, time.perf_counter() - started


@app.command()
def scale(repeats: int = 40) -> None:
    """Opening the store as a server does, and then finding and reading a document's ten segments."""
    chance, times = random.Random(0), {1000: list[tuple[float, float]](), 100_000: []}
    with tempfile.TemporaryDirectory(dir=".") as folder:
        for count in times:
            _fill(Path(folder, str(count)), count)
        os.sync()
        for _ in range(repeats):
            for count, found in times.items():
                found.append(_start_and_look_up(Path(folder, str(count)), count, chance.randrange(10**6)))
    medians = {count: map(statistics.median, zip(*found, strict=True)) for count, found in times.items()}
    print(json.dumps({count: dict(zip(("start_up", "look_up"), pair, strict=True)) for count, pair in medians.items()}))


if __name__ == "__main__":
    keep_freed_memory()
    app()
