"""A real corpus on a real server: how soon it is searchable, how a delete goes, and how well KV follows demand."""

import itertools
import json
import random
import statistics
import subprocess
import tempfile
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import httpx
import typer

from blender.settings import DEFAULT_MODEL
from service.child_server import KVBLEND, child_server
from service.measure.questions.question import built_in_documents

app = typer.Typer(add_completion=False)


@contextmanager
def _serving(*options: str) -> Iterator[tuple[httpx.Client, int]]:
    with (
        tempfile.TemporaryDirectory(dir=".") as store,
        child_server(["--store", store, "--port", "0", *options], log=len) as server,
        httpx.Client(base_url=server.url, timeout=None, trust_env=False) as client,
    ):
        yield client, server.process.pid


def _megabytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmRSS:")[2].split()[0]) >> 10


def _metric(client: httpx.Client, name: str) -> float:
    lines = client.get("/metrics").text.splitlines()
    return float(next(line for line in lines if line.startswith(f"kvblend:{name}{{")).split()[-1])


@app.command()
def index(folder: Path, question: str, model: str = DEFAULT_MODEL, pause: float = 20) -> None:
    """Times `precompute --no-kv --url`. Meanwhile it asks the question, and notes both processes' memory."""
    body = {"messages": [{"role": "user", "content": question}], "retrieve": {"top_k": 2}, "max_tokens": 8}
    with _serving("--model", model) as (client, pid):
        command = [*KVBLEND, "precompute", str(folder), "--url", str(client.base_url), "--no-kv", "--json"]
        started, samples = time.monotonic(), []
        with tempfile.TemporaryFile() as out, subprocess.Popen(command, stdout=out, stderr=subprocess.DEVNULL) as batch:
            while True:
                try:
                    batch.wait(pause)
                    break
                except subprocess.TimeoutExpired:
                    memory = [_megabytes(pid), _megabytes(batch.pid)]
                    blend = client.post("/v1/chat/completions", json=body).raise_for_status().json()["blend"]
                    samples.append([*memory, blend["context_tokens"], blend["timings_ms"]["first_token"]])
            out.seek(0)
            summary = json.load(out)
        figures = {name: summary[name] for name in ("stored", "characters", "tokens")}
        figures |= {"seconds": time.monotonic() - started, "catalog_bytes": _metric(client, "store_catalog_bytes")}
    print(json.dumps(figures | {"server_mb, batch_mb, context_tokens, first_token_ms": samples}))


@app.command()
def delete(file: Path, model: str = DEFAULT_MODEL) -> None:
    """Stores the file as one document, and times its delete and the clearing that follows."""
    with _serving("--model", model, "--embedding-model", "none") as (client, _):
        empty, times = _metric(client, "store_catalog_bytes"), [time.monotonic()]
        document = {"id": "large", "text": file.read_text(errors="replace")}
        client.post("/v1/documents", json={"documents": [document], "kv": False}).raise_for_status()
        times.append(time.monotonic())
        full = _metric(client, "store_catalog_bytes")
        client.delete("/v1/documents/large").raise_for_status()
        times.append(time.monotonic())
        while _metric(client, "store_catalog_bytes") > empty + (full - empty) / 20:
            time.sleep(0.5)
        seconds = [after - before for before, after in itertools.pairwise([*times, time.monotonic()])]
    print(json.dumps(dict(zip(("storing", "deleting", "clearing"), seconds, strict=True))))


@app.command()
def zipf(model: str, documents: int = 200, questions: int = 600) -> None:
    """The share of tokens that hit, on a corpus ten times the cap, beside the best fixed choice and plain LRU."""
    chance, words = random.Random(0), " ".join(one.text for one in built_in_documents()).split()
    given = [{"id": str(n), "text": " ".join(chance.choices(words, k=40))} for n in range(documents)]
    options = ["--model", model, "--embedding-model", "none", "--no-tune", "--audit-share", "0"]
    with _serving(*options) as (client, _):
        sizes = client.post("/v1/estimates", json={"documents": given}).json()["data"]
    cap, ranked = sum(one["bytes"] for one in sizes) // 10, chance.sample(range(documents), documents)
    weights, recent = [1 / rank for rank in range(1, documents + 1)], OrderedDict[int, int]()
    filled = itertools.accumulate(sizes[number]["bytes"] for number in ranked)
    best = {number for number, so_far in zip(ranked, filled, strict=True) if so_far <= cap}

    def replay(asked: Sequence[int]) -> dict[str, float]:
        hits = []
        for number in asked:
            body = {"messages": [{"role": "user", "content": "Why?"}], "documents": [{"id": str(number)}]}
            options = {"max_tokens": 1, "blend": {"mode": "blend", "prefix_cache": False}}
            (segment,) = client.post("/v1/chat/completions", json=body | options).json()["blend"]["segments"]
            hits.append((segment["source"] != "miss", number in best, recent.pop(number, 0) > 0))
            recent[number] = sizes[number]["bytes"]
            while sum(recent.values()) > cap:
                recent.popitem(last=False)
        tokens = [sizes[number]["tokens"] for number in asked]
        shares = (statistics.fmean(column, tokens) for column in zip(*hits, strict=True))
        return dict(zip(("kvblend", "best_fixed", "lru"), shares, strict=True))

    with _serving(*options, "--max-store-size", str(cap)) as (client, _):
        client.post("/v1/documents", json={"documents": given, "kv": False}).raise_for_status()
        replay(chance.choices(ranked, weights, k=questions))
        warm = replay(chance.choices(ranked, weights, k=questions))
        replay(range(documents))
        print(json.dumps({"warm": warm, "after_a_scan": replay(chance.choices(ranked, weights, k=questions // 6))}))


if __name__ == "__main__":
    app()
