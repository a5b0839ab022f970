"""The requests that `benchmarks.limits` measures."""

import json
import random
import time
from collections.abc import Callable
from typing import Any

import httpx

from service.measure.questions.question import sample_documents

MIB = 1 << 20
_WORDS = " ".join(document.text for document in sample_documents()).encode("ascii", "ignore").decode().split()
_BODIES, _PROMPTS = [300_000, 3_000_000, 30 * MIB], [2_000, 20_000, 30 * MIB]

Call = tuple[str, str, dict[str, Any]]
Case = tuple[list[int], Callable[[int], Call]]
"""The sizes, and what makes the call for one of them. That may store what the call needs."""


def _post(path: str, **body: Any) -> Call:
    content = json.dumps(body, separators=(",", ":"), ensure_ascii=False).encode()
    return "POST", path, {"content": content, "headers": {"Content-Type": "application/json"}}


def chat(content: str = "Why?", /, **fields: Any) -> Call:
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
    return _post("/v1/chat/completions", **body | fields)


def _calling(count: int) -> dict[str, Any]:
    function = {"name": "f", "arguments": f'{{"a":[{"[]," * count}0]}}'}
    return {"role": "assistant", "tool_calls": [{"function": function}]}


class Cases:
    """A `wide` text ends in a curly quote and an emoji, at which Python widens all of it to two bytes and to four."""

    def __init__(self, client: httpx.Client, *, wide: bool) -> None:
        self._client, self._ending = client, " \u201d \N{SHIP}" if wide else ""

    def _text(self, size: int) -> str:
        chance = random.Random(size)
        paragraphs = (" ".join(chance.choices(_WORDS, k=100)) for _ in range(size // 400 + 1))
        return "\n\n".join(paragraphs)[:size] + self._ending

    def _long(self, size: int) -> list[dict[str, Any]]:
        return [{"id": "d", "title": "A long one", "text": self._text(size)}]

    def _job(self, documents: list[Any], collection: str) -> str:
        answer = self._client.post(
            "/v1/documents", json={"documents": documents, "collection": collection, "wait": False}
        )
        return f"/v1/jobs/{answer.raise_for_status().json()['id']}"

    def _stored(self, documents: list[Any], collection: str) -> str:
        """As texts alone: their job is cancelled."""
        self._client.post(f"{self._job(documents, collection)}/cancel")
        return collection

    def _one(self, size: int) -> str:
        return self._stored(self._long(size), f"one{size}")

    def _described(self, count: int) -> str:
        for start in range(0, count, 100):
            ids = range(start, min(count, start + 100))
            self._stored([{"id": str(n), "text": "A.", "metadata": {"m": "x" * 250_000}} for n in ids], f"m{count}")
        return f"m{count}"

    def _after_jobs(self, count: int, path: str) -> Call:
        for number in range(count):
            self._stored(["A."], f"{count}-{number}")
        return "GET", path, {}

    def _short(self, count: int) -> list[str]:
        return [self._text(2000 + number) for number in range(count)]

    def finish(self, job: str) -> None:
        while (status := self._client.get(job).json()["status"]) in ("queued", "running"):
            time.sleep(1)
        if status != "completed":
            raise SystemExit(f"The job has {status}.")

    def in_turn(self) -> dict[str, Case]:
        """A document's whole life. Each size goes through these on one server."""
        return {
            "a whole job": (_BODIES, lambda n: _post("/v1/documents", documents=self._long(n), wait=False)),
            "delete a precomputed document": (_BODIES, lambda _: ("DELETE", "/v1/documents/d", {})),
        }

    def apart(self) -> dict[str, Case]:
        text, long, one, described = self._text, self._long, self._one, self._described
        message, counts = {"role": "user", "content": "A"}, [10, 100, 1000]
        return {
            "documents, as a job": (_BODIES, lambda n: _post("/v1/documents", documents=[text(n)], wait=False)),
            "documents, replacing one": (
                _BODIES,
                lambda n: _post("/v1/documents", documents=long(n + 1), collection=one(n), wait=False),
            ),
            "documents, many": (counts, lambda n: _post("/v1/documents", documents=self._short(n), wait=False)),
            "documents, waiting": (_PROMPTS, lambda n: _post("/v1/documents", documents=long(n))),
            "estimates": (_BODIES, lambda n: _post("/v1/estimates", documents=long(n))),
            "upload": (
                _BODIES,
                lambda n: (
                    "POST",
                    "/v1/documents/upload",
                    {"files": {"file": ("a.txt", text(n))}, "data": {"wait": "0"}},
                ),
            ),
            "get a document": (_BODIES, lambda n: ("GET", f"/v1/documents/d?collection={one(n)}", {})),
            "list documents": (
                [10, 100, 400],
                lambda n: ("GET", f"/v1/documents?limit=1000&collection={described(n)}", {}),
            ),
            "delete a pending document": (_BODIES, lambda n: ("DELETE", f"/v1/documents/d?collection={one(n)}", {})),
            "list collections": (counts, lambda n: self._after_jobs(n, "/v1/collections")),
            "delete a collection": ([10, 100, 400], lambda n: ("DELETE", f"/v1/collections/{described(n)}", {})),
            "list jobs": (counts, lambda n: self._after_jobs(n, "/v1/jobs?limit=1000")),
            "get a job": (counts, lambda n: ("GET", self._job(self._short(n), "many"), {})),
            "cancel a job": (counts, lambda n: ("POST", f"{self._job(self._short(n), 'many')}/cancel", {})),
            "chat, text": (_PROMPTS, lambda n: chat(text(n))),
            "chat, a document": (_PROMPTS, lambda n: chat(documents=long(n))),
            "chat, messages": ([100, 1000, 10_000], lambda n: chat(messages=[message] * n)),
            "chat, one document named often": (
                [2, 20, 256],
                lambda n: chat(documents=[{"id": "d"}] * n, collection=one(16 * MIB)),
            ),
            "chat, [] in an ignored field": ([19_000, 190_000, 10 * MIB], lambda n: chat(ignored=[[]] * n)),
            "chat, [] in calls' arguments": ([100, 1000, 180_000], lambda n: chat(messages=[_calling(n)] * 50)),
            "chat, ignored fields": ([10, 100, 540_000], lambda n: chat(**{f"f{k}": 1 for k in range(n)})),
            "chat, an ignored string": (_BODIES, lambda n: chat(ignored=text(n))),
            "responses": (_PROMPTS, lambda n: _post("/v1/responses", input=text(n), max_output_tokens=1)),
            "completions": (_PROMPTS, lambda n: _post("/v1/completions", prompt=text(n), max_tokens=1)),
            "tokenize": ([20_000, 200_000, 2_000_000], lambda n: _post("/tokenize", prompt=text(n))),
            "detokenize": ([10_000, 100_000, MIB], lambda n: _post("/detokenize", tokens=[300] * n)),
            "search": ([100, 1000, 30 * MIB], lambda n: _post("/v1/search", query=text(n), collection=one(1000))),
            "search, $in": (
                [100, 1000, 10_000],
                lambda n: _post("/v1/search", query="A", collection=one(1000), filter={"m": {"$in": [*range(n)]}}),
            ),
            "embeddings": ([20, 200, 2048], lambda n: _post("/v1/embeddings", input=["A ferry."] * n)),
            "embeddings, text": ([1300, 13_000, 130_000], lambda n: _post("/v1/embeddings", input=text(n))),
        }
