"""Precomputes through a server."""

import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import quote, urlencode

from service.client import Client, RefusedError
from service.ingestion.batch.target import Advance, RejectedError
from service.ingestion.estimate import Estimate, Stored
from storage.document import Document
from storage.errors import UserError

_PATIENCE_SECONDS = 600
_POLL_SECONDS = 0.5
_ANY = (Document("Any text."),)


class RemoteTarget:
    def __init__(self, client: Client, collection: str, salt: str) -> None:
        self._client, self._collection, self._salt = client, collection, salt
        self._call("/v1/collections")  # a wrong address or key shows before any file is read

    def _call(self, path: str, body: dict[str, Any] | None = None, method: str | None = None) -> Any:
        """Waits for a server that is busy or still loading."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                return self._client.call(path, body, method)
            except RefusedError as error:
                if error.status in (400, 413):
                    raise RejectedError(str(error)) from error
                if error.status not in (429, 503) or time.monotonic() > deadline:
                    raise
            time.sleep(_POLL_SECONDS)

    def _body(self, documents: Sequence[Document]) -> dict[str, Any]:
        given = [
            {name: getattr(one, name) for name in ("id", "title", "text", "metadata", "source", "page_starts")}
            for one in documents
        ]
        return {"collection": self._collection, "cache_salt": self._salt, "documents": given}

    def _estimates(self, documents: Sequence[Document] = _ANY) -> Any:
        return self._call("/v1/estimates", self._body(documents))

    def estimate(self, documents: Sequence[Document]) -> list[Estimate]:
        return [Estimate(**found) for found in self._estimates(documents)["data"]]

    def store(self, documents: Sequence[Document]) -> list[Stored]:
        answer = self._call("/v1/documents", self._body(documents) | {"kv": False})
        counts = [(one["id"], one["tokens"], one["segments"], one["kv_tokens"]) for one in answer["data"]]
        return [Stored(*own, round(own[1] * self._bytes_each[0] + own[2] * self._bytes_each[1])) for own in counts]

    @cached_property
    def _bytes_each(self) -> tuple[float, float]:
        """What a token's KV takes, and what a segment's file takes besides."""
        short, long = self.estimate(
            [Document("A text of ten words or so, as an example. " * count) for count in (1, 12)]
        )
        a_token = (long.bytes - short.bytes) / (long.tokens - short.tokens)
        return a_token, short.bytes - a_token * short.tokens

    def embed(self) -> None:
        """The server does."""

    def room(self) -> int | None:
        room: int | None = self._estimates()["room_bytes"]
        return room

    def tokens_per_second(self) -> float:
        return float(self._estimates()["tokens_per_second"])

    def fill(self, documents: Sequence[Document], advance: Advance) -> None:
        job, pause = self._call("/v1/documents", self._body(documents) | {"wait": False}), _POLL_SECONDS / 16
        while job["status"] in ("queued", "running"):
            time.sleep(pause := min(2 * pause, _POLL_SECONDS))
            job = self._call(f"/v1/jobs/{job['id']}")
        if job["status"] == "cancelled":
            raise UserError("The job that computes the KV was cancelled.")
        if job["errors"]:
            raise RejectedError(job["errors"][0]["message"])

    def sources(self) -> Iterator[tuple[str, str | None]]:
        query = {"collection": self._collection, "limit": 1000}
        while page := self._call(f"/v1/documents?{urlencode(query)}")["data"]:
            yield from ((entry["id"], entry["source"]) for entry in page)
            query["after"] = page[-1]["id"]

    def delete(self, name: str) -> None:
        path = quote(name, safe="").replace(".", "%2E")  # or the id ".." would be a step up
        try:
            self._call(f"/v1/documents/{path}?{urlencode({'collection': self._collection})}", method="DELETE")
        except RefusedError as error:
            if error.status != 404:
                raise
