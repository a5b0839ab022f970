"""Each route's memory and CPU time at a usual size, at ten times that and just under its limit. It needs Linux.

python -m benchmarks.limits MODEL [--only PATTERN]

A tiny model with a long window shows the server's own costs. `tests.support.tiny.save_model` makes one.
"""

import json
import os
import random
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import typer

from service.measure.evaluation.questions import sample_documents
from service.runtime.child_server import child_server

MIB = 1 << 20
_WORDS = " ".join(document.text for document in sample_documents()).encode("ascii", "ignore").decode().split()

Call = tuple[str, str, dict[str, Any]]


def _text(size: int) -> str:
    chance = random.Random(size)
    paragraphs = (" ".join(chance.choices(_WORDS, k=100)) for _ in range(size // 400 + 1))
    return "\n\n".join(paragraphs)[:size]


def _post(path: str, **body: Any) -> Call:
    return (
        "POST",
        path,
        {"content": json.dumps(body, separators=(",", ":")), "headers": {"Content-Type": "application/json"}},
    )


def _chat(content: str = "Why?", /, **fields: Any) -> Call:
    return _post(
        "/v1/chat/completions", **{"messages": [{"role": "user", "content": content}], "max_tokens": 1} | fields
    )


def _stored(client: httpx.Client, documents: list[dict[str, Any]], collection: str) -> str:
    """As texts alone: their job is cancelled."""
    job = client.post("/v1/documents", json={"documents": documents, "collection": collection, "wait": False})
    client.post(f"/v1/jobs/{job.raise_for_status().json()['id']}/cancel")
    return collection


def _cases(client: httpx.Client) -> dict[str, tuple[list[int], Callable[[int], Call]]]:
    def one(size: int) -> str:
        return _stored(client, [{"id": "d", "text": _text(size)}], f"one{size}")

    def described(count: int) -> str:
        for start in range(0, count, 100):
            ids = range(start, min(count, start + 100))
            _stored(client, [{"id": str(n), "text": "A.", "metadata": {"m": "x" * 250_000}} for n in ids], f"m{count}")
        return f"m{count}"

    def calling(count: int) -> dict[str, Any]:
        function = {"name": "f", "arguments": f'{{"a":[{"[]," * count}0]}}'}
        return {"role": "assistant", "tool_calls": [{"function": function}]}

    bodies, prompts = [300_000, 3_000_000, 30 * MIB], [2_000, 20_000, 30 * MIB]
    message, upload = {"role": "user", "content": "A"}, "/v1/documents/upload"
    return {
        "documents, as a job": (bodies, lambda n: _post("/v1/documents", documents=[_text(n)], wait=False)),
        "documents, as a job, with an emoji": (
            bodies,
            lambda n: _post("/v1/documents", documents=[f"{_text(n)} \N{SHIP}"], wait=False),
        ),
        "documents, waiting": ([2_000, 20_000, 30 * MIB], lambda n: _post("/v1/documents", documents=[_text(n)])),
        "estimates": (bodies, lambda n: _post("/v1/estimates", documents=[_text(n)])),
        "upload": (bodies, lambda n: ("POST", upload, {"files": {"file": ("a.txt", _text(n))}, "data": {"wait": "0"}})),
        "get a document": (bodies, lambda n: ("GET", f"/v1/documents/d?collection={one(n)}", {})),
        "list documents": (
            [10, 100, 400],
            lambda n: ("GET", f"/v1/documents?limit=1000&collection={described(n)}", {}),
        ),
        "delete a document": (bodies, lambda n: ("DELETE", f"/v1/documents/d?collection={one(n)}", {})),
        "delete a collection": ([10, 100, 400], lambda n: ("DELETE", f"/v1/collections/{described(n)}", {})),
        "chat, text": (prompts, lambda n: _chat(_text(n))),
        "chat, messages": ([100, 1000, 10_000], lambda n: _chat(messages=[message] * n)),
        "chat, one document named often": (
            [2, 20, 256],
            lambda n: _chat(documents=[{"id": "d"}] * n, collection=one(16 * MIB)),
        ),
        "chat, [] in an ignored field": ([19_000, 190_000, 10 * MIB], lambda n: _chat(ignored=[[]] * n)),
        "chat, [] in calls' arguments": ([100, 1000, 180_000], lambda n: _chat(messages=[calling(n)] * 50)),
        "chat, ignored fields": ([10, 100, 540_000], lambda n: _chat(**{f"f{k}": 1 for k in range(n)})),
        "chat, an ignored string": (bodies, lambda n: _chat(ignored=_text(n))),
        "responses": (prompts, lambda n: _post("/v1/responses", input=_text(n), max_output_tokens=1)),
        "completions": (prompts, lambda n: _post("/v1/completions", prompt=_text(n), max_tokens=1)),
        "tokenize": ([20_000, 200_000, 2_000_000], lambda n: _post("/tokenize", prompt=_text(n))),
        "detokenize": ([10_000, 100_000, MIB], lambda n: _post("/detokenize", tokens=[300] * n)),
        "search": ([100, 1000, 30 * MIB], lambda n: _post("/v1/search", query=_text(n), collection=one(1000))),
        "search, $in": (
            [100, 1000, 10_000],
            lambda n: _post("/v1/search", query="A", collection=one(1000), filter={"m": {"$in": [*range(n)]}}),
        ),
        "embeddings": ([20, 200, 2048], lambda n: _post("/v1/embeddings", input=["A ferry."] * n)),
        "embeddings, text": ([1300, 13_000, 130_000], lambda n: _post("/v1/embeddings", input=_text(n))),
    }


def _memory(process: Path, name: str) -> int:
    return 1024 * int(process.joinpath("status").read_text().partition(f"{name}:")[2].split()[0])


def _cpu_seconds(process: Path) -> float:
    """With that of the children that it has waited for."""
    return sum(map(int, process.joinpath("stat").read_text().rpartition(")")[2].split()[11:15])) / os.sysconf(
        "SC_CLK_TCK"
    )


@contextmanager
def _watching_health(url: str) -> Iterator[list[float]]:
    waits, done = [0.0], threading.Event()

    def watch() -> None:
        with httpx.Client(trust_env=False, timeout=None) as client:
            while not done.wait(0.05):
                waits.append(client.get(f"{url}/health").raise_for_status().elapsed.total_seconds())

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield waits
    finally:
        done.set()
        watcher.join()


def _measure(model: str, name: str) -> None:
    """On a server of its own, since one keeps the memory that it has freed."""
    with (
        tempfile.TemporaryDirectory(dir=".") as store,
        child_server(["--model", model, "--store", store, "--port", "0", "--no-learn"], log=len) as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=None) as client,
    ):
        process, (method, path, options) = Path(f"/proc/{server.process.pid}"), _chat()
        client.request(method, path, **options)
        idle, (sizes, make) = _memory(process, "VmRSS"), _cases(client)[name]
        for size in sizes:
            method, path, options = make(size)
            time.sleep(0.3)
            process.joinpath("clear_refs").write_text("5")  # which resets the peak
            cpu = _cpu_seconds(process)
            with _watching_health(server.url) as waits:
                answer = client.request(method, path, **options)
                if answer.status_code == 202:  # until it has cut its text and begun to compute
                    before = len(list(Path(store).glob("segments/*/*")))
                    while len(list(Path(store).glob("segments/*/*"))) <= before:
                        time.sleep(0.1)
                    client.post(f"/v1/jobs/{answer.json()['id']}/cancel")
            figures = {"status": answer.status_code, "MB": round((_memory(process, "VmHWM") - idle) / 1e6)}
            times = {"cpu s": round(_cpu_seconds(process) - cpu, 2), "health s": round(max(waits), 2)}
            print(json.dumps({"case": name, "size": size} | figures | times), flush=True)


def main(model: str, only: str = "") -> None:
    """Memory is the server's peak above what it held when it had started."""
    with httpx.Client() as unused:
        names = [name for name in _cases(unused) if re.search(only, name)]
    for name in names:
        _measure(model, name)


if __name__ == "__main__":
    typer.run(main)
