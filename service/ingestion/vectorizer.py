"""Gives passages their vectors: new ones as they are stored, and all others in the background."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from service.engine import Computer
from service.search.embeddings import PASSAGES_A_TURN, TURNED_OFF, Embeddings, NoEmbeddings
from storage.errors import StoreError
from storage.kv.references import in_parts
from storage.search.searched import Searched

_POLL_SECONDS = 2
_RETRY_SECONDS = 30
_GIVING_WAY_SECONDS = 0.25
_GIVING_WAY_TIMES = 8  # before each turn

log = logging.getLogger(__name__)


class Vectorizer:
    """Use it on the event loop. `write` runs a function that may wait for the store."""

    def __init__(self, computer: Computer, write: Callable[..., Awaitable[Any]]) -> None:
        self._computer, self._write = computer, write
        self.model: Embeddings | NoEmbeddings = TURNED_OFF
        """A server sets it before its engine has loaded."""
        self._urgent = 0
        self._catching_up = asyncio.Lock()

    @contextmanager
    def giving_way(self) -> Iterator[None]:
        """To more urgent work, such as making texts searchable by keyword."""
        self._urgent += 1
        try:
            yield
        finally:
            self._urgent -= 1

    async def fill(self, passages: Collection[int]) -> None:
        """For a client that waits. The passages are stored, so a failure only leaves them to the background."""
        model = self.model
        if not isinstance(model, Embeddings):
            return
        try:
            with self.giving_way():
                for some in in_parts(passages, PASSAGES_A_TURN):
                    lacking = await self._write(model.vectors.lacking, some)
                    await self._embed(model, lacking, awaited=True)
        except Exception as error:
            _report(error)

    def count_backlog(self) -> int:
        """The passages that wait for their vectors. It reads the catalog, so use it off the event loop."""
        return self.model.vectors.count_backlog() if isinstance(self.model, Embeddings) else 0

    async def run(self) -> None:
        """Until it is cancelled, once the model is set."""
        while isinstance(self.model, Embeddings):
            succeeded = await self.catch_up()
            await asyncio.sleep(_POLL_SECONDS if succeeded else _RETRY_SECONDS)

    async def catch_up(self) -> bool:
        """Embeds all that is waiting. False if that has failed."""
        try:
            async with self._catching_up:
                while isinstance(self.model, Embeddings):
                    texts = await self._write(self.model.vectors.backlog, PASSAGES_A_TURN)
                    if not texts:
                        break
                    await self._give_way()
                    lacking = await self._write(self.model.vectors.lacking, texts)
                    await self._embed(self.model, lacking, awaited=False)
        except Exception as error:
            _report(error)
            return False
        return True

    async def _give_way(self) -> None:
        """Only for a while, since on a busy server there is always something more urgent."""
        for _ in range(_GIVING_WAY_TIMES):
            if self._urgent:
                await asyncio.sleep(_GIVING_WAY_SECONDS)

    async def _embed(self, model: Embeddings, texts: Mapping[int, Searched], *, awaited: bool) -> None:
        if texts:
            work = await self._write(model.of_passages, texts)
            vectors = await self._computer.run(work, awaited=awaited)
            await self._write(model.vectors.add, vectors)


def _report(error: Exception) -> None:
    if isinstance(error, StoreError):
        log.warning("Embedding is held up. %s", error)
    else:
        log.warning("Embedding is held up. ", exc_info=error)
