"""Real server processes."""

import json
import subprocess
import sys
from contextlib import contextmanager

import httpx

from service.child_server import child_server


@contextmanager
def serving(model, store, *arguments):
    """Yields an HTTP client, with the server's process as its `process`."""
    with (
        child_server(["--model", model, "--store", str(store), "--port", "0", *arguments]) as server,
        httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client,
    ):
        client.process = server.process
        yield client


def chat(client, question="How many cars fit?", **fields):
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": 8, "temperature": 0} | fields
    return client.post("/v1/chat/completions", json=body)


def store(client, documents, **fields):
    given = [{"id": document.id, "title": document.title, "text": document.text} for document in documents]
    return client.post("/v1/documents", json={"documents": given, **fields})


def by_id(documents):
    return [{"id": document.id} for document in documents]


def sources(response):
    return [segment["source"] for segment in response.json()["blend"]["segments"]]


def text(response):
    return response.json()["choices"][0]["message"]["content"]


def command(*arguments, **options):
    line = [sys.executable, "-m", "service.cli", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=300, check=False, **options)


def command_json(*arguments, **options):
    done = command(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
