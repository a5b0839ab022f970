"""The first token behind a long system prompt: computed, and read from the disk after a restart.

python -m benchmarks.prefixes --tokens 6000
"""

import itertools
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import httpx
import typer

from blender.settings import DEFAULT_MODEL
from blender.tokenizer.tokenizer import Tokenizer
from service.child_server import child_server
from service.measure.questions.question import sample_documents
from storage.kv.disk import drop_page_cache


def _system_prompt(model: str, tokens: int) -> str:
    tokenizer, ids = Tokenizer(model), list[int]()
    for document in itertools.cycle(sample_documents()):
        ids += tokenizer.encode(f"{document.body}\n\n").ids
        if len(ids) >= tokens:
            break
    return tokenizer.decode(ids[:tokens])


def _ask(url: str, system: str, question: str) -> dict[str, Any]:
    """The answer has one token, so the client's wait is the time to the first."""
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    with httpx.Client(base_url=url, timeout=None, trust_env=False) as client:
        started = time.perf_counter()
        response = client.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 1, "temperature": 0})
        seconds = time.perf_counter() - started
    answer = response.raise_for_status().json()
    return {
        "seconds": round(seconds, 3),
        "prompt_tokens": answer["usage"]["prompt_tokens"],
        "cached_tokens": answer["usage"]["prompt_tokens_details"]["cached_tokens"],
        "exact": answer["blend"]["exact"],
        "text": answer["choices"][0]["message"]["content"],
        "server_ms": answer["blend"]["timings_ms"],
        "load_average": round(os.getloadavg()[0], 1),
    }


def main(model: str = DEFAULT_MODEL, tokens: int = 6000, folder: Path | None = None) -> None:
    """The store is made in `folder`, which must be on the disk that is to be measured."""
    system, question = _system_prompt(model, tokens), "How many cars can the Petrel carry?"
    with tempfile.TemporaryDirectory(dir=folder or Path.cwd()) as store:
        arguments = ["--model", model, "--store", store, "--port", "0"]
        with child_server(arguments, log=len) as server:
            computed = _ask(server.url, system, question)
            from_memory = _ask(server.url, system, "When does the last boat leave?")
            stopping = time.perf_counter()
        stop_seconds = time.perf_counter() - stopping
        files = list(Path(store).glob("segments/*/*"))
        with child_server(arguments, log=len) as server:
            drop_page_cache(files)
            from_disk = _ask(server.url, system, question)
        figures = {
            "computed": computed,
            "from_memory": from_memory,
            "from_disk": from_disk,
            "times_sooner": round(computed["seconds"] / from_disk["seconds"], 1),
            "stop_seconds": round(stop_seconds, 1),
            "file_bytes": sum(file.stat().st_size for file in files),
        }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    typer.run(main)
