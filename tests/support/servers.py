"""Real servers, on a thread of the test's process or in one of their own, and calls to them."""

import os
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from service.child_server import child_server
from service.cli import serve
from service.http.listening import listen
from service.http.server import Server
from tests.support.commands import Forked


def _client_for(url):
    """The servers speak plain HTTP, and loading the certificates would take longer than most requests."""
    return httpx.Client(base_url=url, timeout=120, trust_env=False, verify=False)


@contextmanager
def _printing(log):
    """pytest shows it if the test fails."""
    try:
        yield
    finally:
        print(*log, sep="")


@contextmanager
def serving(model, store, *arguments):
    """Yields an HTTP client. A server on a thread spares the seconds that a process takes to import torch."""
    settings, *_ = serve.parse(["--model", str(model), "--store", str(store), "--port", "0", *arguments])
    with listen(settings) as listener, ThreadPoolExecutor(1) as thread:
        url, server = f"http://127.0.0.1:{listener.getsockname()[1]}", Server(settings, listener)
        running = thread.submit(server.run_until_stopped)
        try:
            server.worker.engine.thread.startup.result()
            with _client_for(url) as client:
                yield client
        finally:
            server.should_exit = True
            running.result()


@contextmanager
def server_process(model, store, *arguments):
    """Yields an HTTP client, with the server's `process` and a function that gives the lines of its `log`."""
    process = Forked("serve", "--log-format", "text", "--model", model, "--store", store, "--port", 0, *arguments)
    try:
        until(lambda: "Serving " in process.stderr.read_text() or process.wait(0) is not None)
        url = re.search(r'Serving .* at (http://[^\s"]+)', process.stderr.read_text())[1]
        with _client_for(url) as client:
            client.process, client.log = process, lambda: process.stderr.read_text().splitlines()
            yield client
    finally:
        process.terminate()
        process.wait()
        print(process.stderr.read_text())  # pytest shows it if the test fails


@contextmanager
def fresh_server(model, store, *arguments):
    """The same in a new interpreter."""
    log = []

    with (
        _printing(log),
        child_server(["--model", model, "--store", str(store), "--port", "0", *arguments], log=log.append) as server,
        _client_for(server.url) as client,
    ):
        client.process, client.log = server.process, log.copy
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


def metric(client, name, **labels):
    samples = (
        sample for family in text_string_to_metric_families(client.get("/metrics").text) for sample in family.samples
    )
    return sum(s.value for s in samples if s.name == f"kvblend:{name}" and labels.items() <= s.labels.items())


def until(condition):
    deadline = time.monotonic() + 400  # a cluster's job on a busy machine takes minutes
    while time.monotonic() < deadline:
        if condition():
            return
        time.sleep(0.05)
    raise TimeoutError


def terminate_unnoticed(process):
    """A SIGTERM that does not wake the main thread, like one that comes just before that thread begins to wait.

    Linux hands a process's signal to the thread whose id it was sent to.
    """
    if sys.platform != "linux":
        return process.terminate()
    tasks = Path(f"/proc/{process.pid}/task")
    until(lambda: "(sleeping)" in (tasks / str(process.pid) / "status").read_text())
    for thread in sorted({int(task.name) for task in tasks.iterdir()} - {process.pid}):
        with suppress(FileNotFoundError, ProcessLookupError):  # it has ended
            blocked = int((tasks / str(thread) / "status").read_text().partition("SigBlk:")[2].split()[0], 16)
            if not blocked >> (signal.SIGTERM - 1) & 1:
                return os.kill(thread, signal.SIGTERM)
    raise AssertionError("No other thread takes the signal.")


def learning_done(client):
    until(lambda: metric(client, "learning_backlog") == 0)


def api_of(client, key="unused"):
    http_client = openai.DefaultHttpxClient(trust_env=False, verify=False)
    return openai.OpenAI(base_url=str(client.base_url.join("/v1")), api_key=key, max_retries=0, http_client=http_client)
