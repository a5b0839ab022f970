"""Self-tuning and audits on a real server: what they take, how they delay requests, and what audits catch."""

import json
import os
import random
import signal
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import typer

from blender.settings import DEFAULT_MODEL
from service.child_server import child_server
from service.measure.questions.files import read_questions
from service.measure.questions.question import SYSTEM, Question

_PAUSE_SECONDS = (1.5, 2.5)  # between timed requests, so that each meets spare work under way

Json = dict[str, Any]

app = typer.Typer(add_completion=False)


class Server:
    def __init__(self, client: httpx.Client, pid: int, store: Path) -> None:
        self.client, self.pid, self.folder = client, pid, store

    def megabytes(self, figure: str = "VmRSS") -> int:
        return int(Path(f"/proc/{self.pid}/status").read_text().partition(f"{figure}:")[2].split()[0]) >> 10

    def get(self, path: str) -> Json:
        found: Json = self.client.get(path).raise_for_status().json()
        return found

    def store(self, questions: Sequence[Question]) -> None:
        for documents in dict.fromkeys(tuple(_documents(question)) for question in questions):
            given = [{"title": title, "text": text} for title, text in documents]
            self.client.post("/v1/documents", json={"documents": given}).raise_for_status()

    def ask(self, question: Question, tokens: int = 32, **blend: object) -> Json:
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question.content}]
        documents = [{"title": title, "text": text} for title, text in _documents(question)]
        body = {"messages": messages, "documents": documents, "max_tokens": tokens, "temperature": 0, "blend": blend}
        found: Json = self.client.post("/v1/chat/completions", json=body).raise_for_status().json()
        return found | {"is_right": question.is_met_by(found["choices"][0]["message"]["content"])}

    def first_token(self, question: Question, **blend: object) -> float:
        return float(self.ask(question, 1, prefix_cache=False, **blend)["blend"]["timings_ms"]["first_token"]) / 1000


def _documents(question: Question) -> list[tuple[str | None, str]]:
    return [(document.title, document.text) for document in question.documents]


@contextmanager
def _serving(model: str, *options: str) -> Iterator[Server]:
    with tempfile.TemporaryDirectory(dir=".") as store:
        arguments = ["--model", model, "--store", store, "--port", "0", "--no-learn", "--embedding-model", "none"]
        with (
            child_server([*arguments, *options], log=len) as server,
            httpx.Client(base_url=server.url, timeout=600, trust_env=False) as client,
        ):
            yield Server(client, server.process.pid, Path(store))


def _timed_alone(server: Server, other: Server, question: Question, ratio: float) -> float:
    """The other is stopped meanwhile, so that the two can take turns on one machine."""
    os.kill(other.pid, signal.SIGSTOP)
    try:
        time.sleep(random.uniform(*_PAUSE_SECONDS))
        return server.first_token(question, mode="blend", ratio=ratio)
    finally:
        os.kill(other.pid, signal.SIGCONT)


@app.command()
def tune(file: Path, model: str, out: Path | None = None) -> None:
    """For a model without a profile. `file` has contexts of 4,000 tokens, and `out` gets the profile."""
    with _serving(model, "--audit-share", "0") as server:
        started, before = time.monotonic(), server.megabytes()
        peak = before
        while server.get("/ready")["profile"] == "tuning":
            time.sleep(0.2)
            peak = max(peak, server.megabytes())
        seconds, questions = time.monotonic() - started, read_questions(file, 0, 1)
        full = statistics.median(server.first_token(questions[0], mode="full") for _ in range(3))
        figures = {"tuning_seconds": seconds, "full_prefill_seconds": full, "full_prefills": seconds / full}
        print(json.dumps(figures | {"added_megabytes": peak - before}))
        if out:
            out.write_bytes(next(server.folder.glob("profiles/*.json")).read_bytes())


@app.command()
def delay(file: Path, model: str = DEFAULT_MODEL, ratio: float = 0.06, repeats: int = 12) -> None:
    """A blend's first token on a server that tunes, or with a profile audits, and on one that does neither."""
    (question,) = read_questions(file, 0, 1)
    with _serving(model, "--no-tune", "--audit-share", "0") as idle:
        share = "0" if idle.get("/ready")["profile"] == "none" else "1"
        with _serving(model, "--audit-share", share) as busy:
            for server in (busy, idle):
                server.store([question])
            turns = [(busy, idle), (idle, busy)]
            _, *pairs = [[_timed_alone(*turn, question, ratio) for turn in turns] for _ in range(repeats + 1)]
            added = busy.megabytes("VmHWM") - idle.megabytes("VmHWM")
    later = statistics.median(with_work / without for with_work, without in pairs) - 1
    print(json.dumps({"seconds": pairs, "later_by": later, "added_megabytes": added}))


@app.command()
def audit(file: Path, model: str = DEFAULT_MODEL, selector: str | None = None, limit: int = 100) -> None:
    """Audits every answer, and prints a line for each added ratio that was in force.

    Each question is first asked under full prefill, whose KV then makes its audit quick.
    """
    questions, tallies = read_questions(file, 0, limit), dict[float, Counter[str]]()
    with _serving(model, "--audit-share", "1") as server:
        server.store(questions)
        for number, question in enumerate(questions):
            before, full = server.get("/v1/audits"), server.ask(question, mode="full")
            served = server.ask(question, prefix_cache=False, selector=selector)
            disagrees = False
            if served["blend"]["reused_tokens"]:
                while (after := server.get("/v1/audits"))["audits"] == before["audits"]:
                    time.sleep(0.1)
                disagrees = after["data"][0]["disagrees"]
            lost = full["is_right"] and not served["is_right"]
            tallies.setdefault(before["collections"].get("default", 0), Counter(first=number + 1)).update(
                answers=1,
                ratios=served["blend"]["ratio"],
                right_under_full=full["is_right"],
                right=served["is_right"],
                disagreements=disagrees,
                lost=lost,
                caught=lost and disagrees,
            )
    for added, tally in tallies.items():
        print(json.dumps({"added_ratio": added, "mean_ratio": tally.pop("ratios") / tally["answers"], **tally}))


if __name__ == "__main__":
    app()
