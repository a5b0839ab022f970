"""Precomputes through a server."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import quote, urlencode

from service.client import Client, NoAnswerError, RefusedError
from service.ingestion.batch.target import Advance, Held, JobLostError, RejectedError
from service.ingestion.estimate import Estimate, Revision, Stored
from storage.document import Document
from storage.errors import UserError

_PATIENCE_SECONDS = 600
_POLL_SECONDS = 0.5
_ANY = (Document("Any text."),)
_SENT = ("id", "title", "text", "metadata", "source", "page_starts", "origin", "replaces")
_BUSY = (429, 503)
_DOWN_BEHIND_A_PROXY = (502, 504)

log = logging.getLogger(__name__)


class RemoteTarget:
    def __init__(self, client: Client, collection: str, salt: str, *, outlasts_server: bool = False) -> None:
        """With `outlasts_server`, it waits for as long as a server that has once answered is down."""
        self._client = client
        self._collection = collection
        self._salt = salt
        self._outlasts_server = False
        if self._call_if_found("/v1/revisions", {"ids": []}) is None:  # so a wrong key, too, shows before any reading
            raise UserError(f"{client.url} has no /v1/revisions. Check the address, or upgrade the server.")
        self._outlasts_server = outlasts_server

    def _call(self, path: str, body: dict[str, Any] | None = None, method: str | None = None) -> Any:
        """Waits for a server that is busy or still loading. Each call is safe to repeat."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        has_warned = False
        while True:
            try:
                return self._client.call(path, body, method)
            except (NoAnswerError, RefusedError) as error:
                status = error.status if isinstance(error, RefusedError) else None
                if status in (400, 413):
                    raise RejectedError(str(error)) from error
                is_down = status is None or status in _DOWN_BEHIND_A_PROXY
                if self._outlasts_server:
                    will_wait = is_down or status in _BUSY
                else:
                    will_wait = status in _BUSY and time.monotonic() < deadline
                if not will_wait:
                    raise
                if is_down and not has_warned:
                    log.warning("Waiting for the server. %s", error)
                    has_warned = True
            time.sleep(_POLL_SECONDS)

    def _call_if_found(self, path: str, body: dict[str, Any] | None = None, method: str | None = None) -> Any:
        """None for a 404."""
        try:
            return self._call(path, body, method)
        except RefusedError as error:
            if error.status == 404:
                return None
            raise

    def _body(self, documents: Sequence[Document]) -> dict[str, Any]:
        given = [{name: getattr(one, name) for name in _SENT} for one in documents]
        return {"collection": self._collection, "cache_salt": self._salt, "documents": given}

    def _estimates(self, documents: Sequence[Document] = _ANY) -> Any:
        return self._call("/v1/estimates", self._body(documents))

    def estimate(self, documents: Sequence[Document]) -> list[Estimate]:
        return [Estimate(**found) for found in self._estimates(documents)["data"]]

    def store(self, documents: Sequence[Document]) -> list[Stored]:
        answer = self._call("/v1/documents", self._body(documents) | {"kv": False})
        return [self._stored(entry) for entry in answer["data"]]

    def _stored(self, entry: dict[str, Any]) -> Stored:
        token_bytes, segment_bytes = self._bytes_each
        return Stored(
            id=entry["id"],
            tokens=entry["tokens"],
            segments=entry["segments"],
            kv_tokens=entry["kv_tokens"],
            bytes=round(entry["tokens"] * token_bytes + entry["segments"] * segment_bytes),
        )

    @cached_property
    def _bytes_each(self) -> tuple[float, float]:
        """What a token's KV takes, and what a segment's file takes besides."""
        short, long = self.estimate(
            [Document("A text of ten words or so, as an example. " * count) for count in (1, 12)]
        )
        a_token = (long.bytes - short.bytes) / (long.tokens - short.tokens)
        return a_token, short.bytes - a_token * short.tokens

    def embed(self, meanwhile: Callable[[], object] = lambda: None) -> None:
        """The server does."""

    def room(self) -> int | None:
        room: int | None = self._estimates()["room_bytes"]
        return room

    def tokens_per_second(self) -> float:
        return float(self._estimates()["tokens_per_second"])

    def fill(self, documents: Sequence[Document], advance: Advance) -> None:
        body = {"collection": self._collection, "cache_salt": self._salt, "ids": [one.id for one in documents]}
        job = self._call_if_found("/v1/jobs", body)
        if job is None:  # they have all been deleted since
            return
        pause = _POLL_SECONDS / 16
        while job["status"] in ("queued", "running"):
            pause = min(2 * pause, _POLL_SECONDS)
            time.sleep(pause)
            advance(0)
            job = self._call_if_found(f"/v1/jobs/{job['id']}")
            if job is None:
                raise JobLostError("The server no longer has the job that computes the KV.")
        if job["status"] == "cancelled":
            raise JobLostError("The job that computes the KV was cancelled.")
        if job["errors"]:
            raise RejectedError(job["errors"][0]["message"])

    def held(self) -> Iterator[Held]:
        query = {"collection": self._collection, "limit": 1000}
        while True:
            page = self._call(f"/v1/documents?{urlencode(query)}")["data"]
            if not page:
                return
            for entry in page:
                origin = entry.get("origin")  # one that came over the API has none
                yield Held(id=entry["id"], origin=origin, source=entry["source"])
            query["after"] = page[-1]["id"]

    def revisions(self, ids: Sequence[str]) -> list[Revision]:
        body = {"collection": self._collection, "cache_salt": self._salt, "ids": ids}
        try:
            answer = self._call("/v1/revisions", body)
        except RejectedError:  # the body is over the server's limit, so these documents' files are read
            return []
        return [Revision(**found) for found in answer["data"]]

    def delete(self, held: Held) -> bool:
        path = quote(held.id, safe="").replace(".", "%2E")  # or the id ".." would be a step up
        query = urlencode({"collection": self._collection, "origin": held.origin})
        return self._call_if_found(f"/v1/documents/{path}?{query}", method="DELETE") is not None
