"""A small client for kvblend and for other OpenAI-compatible servers."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import httpx

from storage.document import Document
from storage.errors import UserError


@dataclass(frozen=True)
class TimedAnswer:
    text: str
    first_token_seconds: float
    tokens_per_second: float | None
    """After the first token."""
    last_chunk: dict[str, Any]
    refusal: str | None = None


class RefusedError(UserError):
    """A server answered with an error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class NoAnswerError(UserError):
    """A server could not be reached, or broke off."""


def _reason(response: httpx.Response) -> str:
    reason = response.read().decode(errors="replace")
    with suppress(ValueError, LookupError, TypeError):
        reason = str(json.loads(reason)["error"]["message"])
    return " ".join(reason.split())[:300]


class Client:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        """`url` may end in /v1 or not."""
        self.url = url.rstrip("/").removesuffix("/v1")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise UserError("An API key is printable ASCII.")
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._http = httpx.Client(headers=headers, timeout=httpx.Timeout(None, connect=10), trust_env=False)

    def close(self) -> None:
        self._http.close()

    @contextmanager
    def _call(
        self, path: str, body: dict[str, Any] | None = None, method: str | None = None
    ) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(
                method or ("GET" if body is None else "POST"), self.url + path, json=body
            ) as response:
                if not response.is_success:
                    status = response.status_code
                    raise RefusedError(f"{self.url}{path} answered {status}: {_reason(response)}", status)
                yield response
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise NoAnswerError(f"{self.url} cannot be reached: {error}") from error
        except (json.JSONDecodeError, LookupError) as error:
            raise UserError(f"{self.url}{path} did not answer as an OpenAI-compatible server does.") from error

    def call(self, path: str, body: dict[str, Any] | None = None, method: str | None = None) -> Any:
        with self._call(path, body, method) as response:
            return json.loads(response.read())

    def model(self) -> str:
        with self._call("/v1/models") as response:
            return str(json.loads(response.read())["data"][0]["id"])

    def collections(self) -> list[str]:
        with self._call("/v1/collections") as response:
            return [entry["id"] for entry in json.loads(response.read())["data"]]

    def precompute(self, documents: Sequence[Document], collection: str, salt: str = "") -> list[dict[str, Any]]:
        given = [{"id": document.id, "title": document.title, "text": document.text} for document in documents]
        with self._call(
            "/v1/documents", {"collection": collection, "cache_salt": salt, "documents": given}
        ) as response:
            return list(json.loads(response.read())["data"])

    def ask(self, body: dict[str, Any], show: Callable[[str], None] | None = None) -> TimedAnswer:
        """Streams a greedy chat completion. The first token is the first chunk with text or a finish reason."""
        body = {**body, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        text, times, chunk, started = "", [], {}, time.perf_counter()
        refusal = None
        with self._call("/v1/chat/completions", body) as response:
            for line in response.iter_lines():
                if line.startswith("data:") and line.removeprefix("data:").strip() != "[DONE]":
                    chunk = json.loads(line.removeprefix("data:"))
                    if "error" in chunk:
                        raise UserError(f"{self.url} failed in mid-answer: {chunk['error']}")
                    for choice in chunk["choices"]:
                        text += (piece := choice["delta"].get("content") or "")
                        times += [time.perf_counter()] if piece or choice.get("finish_reason") else []
                        refusal = choice["delta"].get("refusal") or refusal
                        if show:
                            show(piece)
            later = (chunk.get("usage") or {}).get("completion_tokens", 0) - 1
            rate = later / (times[-1] - times[0]) if later > 0 and len(times) > 1 else None
            return TimedAnswer(text, times[0] - started, rate, chunk, refusal)
